"""What each released format stored still opens, whole."""

import asyncio
import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from arbor.cli.stored_runs import StoredRuns
from arbor.config.server import Limits
from arbor.runs.kinds import decode_record
from arbor.store import schema
from arbor.store.manifests import read_manifest
from arbor.store.storage import Storage
from scripts.store_format_sample import ARCHIVE
from tests.jobs import final_of, finished, jsonl, preferences
from tests.servers import greedy_reply, ok, post_fixed, same_weights, weights_in
from tests.tinkering import folder_of
from tests.training import relative_error

ARCHIVES = sorted(
    (Path(__file__).parents[1] / "formats").glob("*.tar.gz"), key=lambda file: int(file.name.split("-")[1])
)


def test_the_current_format_has_a_stored_copy():
    assert ARCHIVE.name in [archive.name for archive in ARCHIVES], "run python -m scripts.store_format_sample"


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.name)
def test_a_stored_copy_serves_its_ended_runs_and_resumes_its_live_one(
    server_type, archive, tmp_path, monkeypatch
):
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
    text = (tmp_path / "expected.json").read_text().replace("STORAGE", str(tmp_path / "storage"))
    expected = json.loads(text)
    live, full, lora = expected["states"]

    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    with server_type(tmp_path) as server:
        for state in (full, lora):
            found = ok(server.http.get(f"runs/{state['job_id']}"))
            # A later release may have more options.
            for key in ("options", "option_sources"):
                found[key] = {name: found[key][name] for name in state.get(key, [])}
            # The changelog has the upgrade steps for these fields.
            gone = ("parked", "condition", "status", "pending_batch_ids")
            state = {key: value for key, value in state.items() if key not in gone}
            assert {key: found[key] for key in state} == state
            assert (
                ok(server.http.get(f"runs/{state['job_id']}/steps"))["data"][-1]["metrics"]
                == state["metrics"]
            )
            text, logprobs = expected["replies"][state["job_id"]]
            assert greedy_reply(server, state["checkpoints"]["final"]) == (
                text,
                pytest.approx(logprobs, abs=1e-4),
            )
        assert greedy_reply(server, lora["current_model"])[0] == text

        run, heir = (
            server.client.get_run(live["job_id"]),
            server.client.start_run(live["checkpoints"]["named"], learning_rate=1e-2, groups_per_step=2),
        )
        assert ok(post_fixed(server, run, 5))["receipt"]["outcome"] == "duplicate"
        for number in (4, 5):
            ok(post_fixed(server, heir, number))
        for folder in (run.checkpoint("recovered"), heir.checkpoint("resumed")):
            assert relative_error(weights_in(folder), weights_in(lora["checkpoints"]["final"])) < 1e-3
        item = {"sample_ids": [expected["sample"]], "reward": 1}
        assert ok(server.grpo("step", job_id=run.job_id, batch=[item]))["receipt"]["exact"] == 1

        if answer := expected.get("answer"):
            found = server.http.get(f"runs/{run.job_id}/evaluations/1/answer", params={"task": "task"})
            assert (ok(found), run.evaluations()) == (answer, {1: {"score": 0.5}})

        if alias := expected.get("alias"):
            found = ok(server.http.get("aliases/app"))
            assert {key: found[key] for key in alias["state"]} == alias["state"]
            ok(server.chat("app", {"X-API-Key": alias["key"]}))
            assert server.client.start_candidate("app").terminate().groups["trained"] == 1
            for state in (lora, full):
                assert greedy_reply(server, "app")[0] == expected["replies"][state["job_id"]][0]
                if state is lora:
                    server.client.roll_back("app")

        if tinker := expected.get("tinker"):
            folder = server.client.get_run(tinker["run"]).checkpoint("recovered")
            assert relative_error(weights_in(folder), weights_in(folder_of(server, tinker["twin"]))) < 1e-3
            api, call = server.url.replace("/v1/", "/api/v1/"), {"model_id": tinker["run"], "seq_id": 99}
            promise = ok(server.http.post(f"{api}save_weights", json=call | {"path": "later"}))
            saved = ok(server.http.post(f"{api}retrieve_future", json=promise))
            assert same_weights(folder_of(server, saved["path"]), folder)

        if jobs := expected.get("jobs"):
            job, twin = (
                finished(server, server.openai.fine_tuning.jobs.retrieve(id)) for id in jobs.values()
            )
            assert (
                relative_error(weights_in(final_of(server, job)), weights_in(final_of(server, twin))) < 1e-3
            )
            assert server.openai.files.content(job.training_file).text == jsonl(preferences(3))


@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.name)
def test_a_stored_copy_is_listed_unchanged_and_upgraded_even_after_a_crash(archive, tmp_path, monkeypatch):
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
    root = tmp_path / "storage"
    files_before = set(root.glob("runs/**/*"))
    listed = StoredRuns(root).records
    assert set(root.glob("runs/**/*")) == files_before
    with closing(sqlite3.connect(root / "arbor.db")) as sql:
        assert archive.name.startswith(f"database-{schema.check_format(sql)}-")
    *earlier, last = schema.MIGRATIONS

    def crashing(sql, folders):
        if isinstance(last, str):
            sql.executescript(f"BEGIN; {last}")
        else:
            last(sql, folders)
        raise SystemError("killed")

    if archive.name != ARCHIVE.name:
        with monkeypatch.context() as patch:
            patch.setattr(schema, "MIGRATIONS", [*earlier, crashing])
            with pytest.raises(SystemError):
                Storage(root, Limits(), decode_record)
    Storage(root, Limits(), decode_record).close()
    stored = StoredRuns(root)
    assert stored.records == listed
    for state in json.loads((tmp_path / "expected.json").read_text())["states"]:
        run = stored.find(state["job_id"])
        assert (run.step, list(run.checkpoints)) == (state["step"], list(state["checkpoints"]))
        assert any(stored.folders.tokenizer(run.id).glob("tokenizer*"))
        assert read_manifest(stored.folders.checkpoint(run.id, "named")).options["learning_rate"] == 1e-2
    with closing(Storage(root, Limits(), decode_record)) as storage:
        for run in stored.records:
            if run.kind == "tinker" and run.has_backlog:
                assert asyncio.run(storage.database.tinker_calls.after(run.id, 0))


def test_damaged_files_of_one_run_do_not_keep_a_storage_from_being_upgraded(tmp_path):
    with tarfile.open(next(each for each in ARCHIVES if each.name.startswith("database-7-"))) as files:
        files.extractall(tmp_path, filter="data")
    root = tmp_path / "storage"
    listed = StoredRuns(root).records
    next(root.glob("runs/*/checkpoints/named/arbor.json")).write_text("{")
    with closing(sqlite3.connect(root / "arbor.db")) as sql, sql:
        assert sql.execute("UPDATE instructions SET payload = 'lost'").rowcount
    Storage(root, Limits(), decode_record).close()
    assert StoredRuns(root).records == listed
