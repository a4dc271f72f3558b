"""Stores a small storage folder of the current format under tests/formats, for later releases to open.

python -m scripts.store_format_sample
"""

import json
import os
import tarfile
import tempfile
from pathlib import Path

from arbor.store.manifests import CHECKPOINT_FORMAT
from arbor.store.schema import MIGRATIONS
from tests import tiny
from tests.jobs import finished, preferences, submit
from tests.servers import Server, eventually, frozen, greedy_reply, ok, post_fixed
from tests.tinkering import ADAM, connect, create, lesson, train

# Under a hub name, in a cache of its own, so that nothing stored holds a path.
MODEL, COMMIT = "arbor-tests/tiny", "0" * 40
OPTIONS = {"learning_rate": 1e-2, "groups_per_step": 2}
LORA = OPTIONS | {"lora_config": {"r": 2}}
JOB = {"learning_rate": 1e-2, "lora_config": {"r": 2}, "save_steps": 100}
ARCHIVE = Path("tests/formats") / f"database-{len(MIGRATIONS)}-checkpoint-{CHECKPOINT_FORMAT}.tar.gz"


def make_storage(folder: Path) -> dict[str, object]:
    """Returns what a server must find in it."""
    cached = folder / "hub" / f"models--{MODEL.replace('/', '--')}"
    tiny.make_model(cached / "snapshots" / COMMIT, hidden_size=16, intermediate_size=16, head_dim=4)
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text(COMMIT)
    offline = ["env", "HF_HUB_OFFLINE=1", f"HF_HUB_CACHE={folder / 'hub'}"]
    with Server(folder, {"training": {"save_seconds": 0}}, wrapper=offline) as server:
        lora, full, live = (server.client.start_run(MODEL, **options) for options in (LORA, OPTIONS, LORA))
        for run, groups in ((lora, 6), (full, 2), (live, 4)):
            for number in range(groups):
                ok(post_fixed(server, run, number))
            run.checkpoint("named")
        replies = {run.job_id: greedy_reply(server, run.terminate().current_model) for run in (lora, full)}
        (sample,) = live.sample("hello", max_tokens=4)
        (answered,) = live.sample("question", max_tokens=4)
        live.add_evaluation(1, {"score": 0.5}, {"task": (answered, 0.5)})
        answer = ok(server.http.get(f"runs/{live.job_id}/evaluations/1/answer", params={"task": "task"}))
        for run in (full, lora):
            server.client.promote("app", run.job_id)
        server.client.configure_alias("app", keep_replies_hours=10 * 365 * 24)
        server.client.feedback("app", server.client.sample("app", "hello", max_tokens=4), 1)
        key, state = server.client.create_key("app"), server.http.get("aliases/app").text
        alias = {"key": key, "state": json.loads(state.replace(str(server.storage), "STORAGE"))}
        service = connect(server.url)
        ahead, behind = (create(service, MODEL, rank=2) for _ in range(2))
        train(ahead, 0, 1)
        train(behind, 0)
        behind.forward_backward(lesson(1), "cross_entropy").result()
        tinker = {"run": behind.model_id, "twin": ahead.save_state("twin").result().path}
        twin = finished(server, submit(server, MODEL, preferences(3), "dpo", options=JOB, batch_size=2))
        with frozen(*server.children("arbor.trainer")):
            job = submit(server, MODEL, preferences(3), "dpo", options=JOB, batch_size=2)
            behind.optim_step(ADAM)
            eventually(lambda: server.client.get_run(behind.model_id).status().step == 2)
            for number in (4, 5):
                ok(post_fixed(server, live, number))
            states = server.http.get("runs").text.replace(str(server.storage), "STORAGE")
            server.kill()
    # The live run has had the same groups as the first, but has not trained the last two.
    # One Tinker run lacks only its last optimizer step, which is accepted, to equal its twin.
    grpo = [state for state in json.loads(states)["data"] if state["kind"] == "grpo"]
    jobs = {"queued": job.id, "twin": twin.id}
    expected = {"jobs": jobs, "states": grpo, "replies": replies, "sample": sample.id, "tinker": tinker}
    return expected | {"answer": answer, "alias": alias}


if __name__ == "__main__":
    os.environ["TINKER_TELEMETRY"] = "0"
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE, "x:gz") as archive:
        Path(scratch, "expected.json").write_text(json.dumps(make_storage(Path(scratch))))
        storage = [
            "storage/runs",
            "storage/files",
            *(f"storage/{file.name}" for file in Path(scratch).glob("storage/arbor.db*")),
        ]
        for name in ("expected.json", "hub", *storage):
            archive.add(Path(scratch, name), name)
