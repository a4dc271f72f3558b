"""Stores a small storage folder of the current format under tests/formats, for later releases to open.

python -m scripts.store_format_sample
"""

import json
import tarfile
import tempfile
from pathlib import Path

from arbor.store.folders import CHECKPOINT_FORMAT
from arbor.store.schema import MIGRATIONS
from tests import tiny
from tests.servers import Server, frozen, greedy_reply, ok, post_fixed

# Under a hub name, in a cache of its own, so that nothing stored holds a path.
MODEL, COMMIT = "arbor-tests/tiny", "0" * 40
OPTIONS = {"learning_rate": 1e-2, "groups_per_step": 2}
LORA = OPTIONS | {"lora_config": {"r": 2}}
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
        with frozen(*server.children("arbor.trainer")):
            for number in (4, 5):
                ok(post_fixed(server, live, number))
            states = server.http.get("runs").text.replace(str(server.storage), "STORAGE")
            server.kill()
    # The live run has had the same groups as the first, but has not trained the last two.
    return {"states": json.loads(states)["data"], "replies": replies, "sample": sample.id}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE, "x:gz") as archive:
        Path(scratch, "expected.json").write_text(json.dumps(make_storage(Path(scratch))))
        storage = [
            "storage/runs",
            *(f"storage/{file.name}" for file in Path(scratch).glob("storage/arbor.db*")),
        ]
        for name in ("expected.json", "hub", *storage):
            archive.add(Path(scratch, name), name)
