"""Deleting runs and checkpoints."""

import asyncio
import json
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

import arbor
from arbor import ArborError
from arbor.runs.checkpoints import starting_weights
from arbor.sampling.workers.pool import Pool
from arbor.store.folders import size_on_disk
from tests.cli.test_cli import arbor_command
from tests.jobs import demonstrations, finished, submit
from tests.light_server import LightServer
from tests.servers import Server, greedy_reply, ok, post_fixed, post_group, refusal, seen_from, small_disk
from tests.store.test_formats import ARCHIVES
from tests.tinkering import connect, create, train

LORA = {"lora": True, "learning_rate": 1e-2, "groups_per_step": 1}


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


def trained(server, model, **options):
    run = server.client.start_run(model, **LORA | options)
    ok(post_fixed(server, run, 0))
    run.checkpoint("a b+c")
    return run


def rows_of(storage, run_id):
    """In every table but the aliases', including any that a later format adds."""
    with closing(sqlite3.connect(storage / "arbor.db")) as sql:
        tables = [name for (name,) in sql.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        query = "SELECT count(*) FROM {} WHERE {} = ?"
        return sum(
            sql.execute(query.format(name, "id" if name == "runs" else "run_id"), [run_id]).fetchone()[0]
            for name in tables
            if name not in ("aliases", "alias_traffic")
        )


def models(server):
    return [model.id for model in server.openai.models.list()]


def test_a_deleted_run_leaves_nothing_and_frees_its_name(server, llama):
    run = trained(server, llama, name="gone")
    run.add_evaluation(1, {"score": 1}, {"task": (run.sample("hello", max_tokens=2)[0], 1)})
    with pytest.raises(ArborError, match="has not ended; terminate or cancel it first"):
        run.delete()
    state, folder = run.terminate(), server.storage / "runs" / run.job_id
    names = [run.model, state.checkpoints["final"]]
    for name in names:
        ok(server.chat(name))

    assert state.disk_bytes == sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
    assert run.delete() == state.disk_bytes
    assert not list(folder.parent.glob(f"*{run.job_id}*"))
    assert not rows_of(server.storage, run.job_id)
    assert run.job_id not in models(server) + [each.job_id for each in server.client.list_runs()]
    for answer in (*map(server.chat, names), server.http.delete(f"runs/{run.job_id}")):
        refusal(answer, 404)
    again = server.client.start_run(llama, lora=True, name="gone", learning_rate=1)
    assert again.cancel().step == 0
    holder = trained(server, llama, name="gone")
    assert holder.job_id in arbor_command("delete", "gone", "--cancel", "--url", server.url).stdout


def test_a_live_run_goes_on_without_a_deleted_checkpoint_as_does_one_that_began_from_it(server, llama):
    run = trained(server, llama)
    before, heir = run.status(), server.client.start_run(folder := run.status().checkpoints["a b+c"])
    reply = greedy_reply(server, folder)
    freed = run.delete_checkpoint("a b+c")
    assert freed > 0
    assert (run.status().checkpoints, run.status().disk_bytes) == ({}, before.disk_bytes - freed)
    refusal(server.chat(folder), 404)
    for name in ("a b+c", "..", "", "../versions"):
        with pytest.raises(ArborError):
            run.delete_checkpoint(name)
    post_group(run)
    assert run.terminate().policy_version == 2
    run.delete()
    assert greedy_reply(server, heir.model)[0] == reply[0]
    post_group(heir)
    assert heir.terminate().policy_version == 1


def test_what_is_another_runs_base_model_is_refused_by_name_until_that_run_is_gone(server, llama):
    (full := trained(server, llama, lora=False)).terminate()
    (adapter := trained(server, full.job_id)).terminate()
    for route in (f"runs/{full.job_id}", f"runs/{full.job_id}/checkpoints/final"):
        assert f"run {adapter.job_id} has" in refusal(server.http.delete(route), 409)
    full.delete_checkpoint("a b+c")
    ok(server.chat(adapter.model))
    done = arbor_command("delete", full.job_id, adapter.job_id, "--storage", server.storage)
    assert (done.returncode, done.stdout.count("Deleted")) == (0, 2), done.stderr
    assert not {full.job_id, adapter.job_id} & {each.job_id for each in server.client.list_runs()}


def test_a_live_run_is_not_cancelled_for_a_deletion_that_is_refused(server, llama):
    full = trained(server, llama, lora=False)
    adapter = trained(server, full.status().checkpoints["a b+c"])
    assert adapter.job_id in arbor_command("delete", full.job_id, "--cancel", "--url", server.url).stderr
    assert full.status().state == "running"
    assert not arbor_command(
        "delete", full.job_id, adapter.job_id, "--cancel", "--url", server.url
    ).returncode


def test_a_run_that_another_is_starting_from_is_refused_until_that_has_its_copy(server, llama, monkeypatch):
    if not isinstance(server, LightServer):
        pytest.skip("only a server in this process can be held up at that moment")
    (old := trained(server, llama)).terminate()
    copying, may_go_on, copy = threading.Event(), threading.Event(), shutil.copytree

    def slow_copy(*arguments, **options):
        copying.set()
        may_go_on.wait(60)
        return copy(*arguments, **options)

    monkeypatch.setattr(shutil, "copytree", slow_copy)
    with ThreadPoolExecutor() as threads:
        heir = threads.submit(server.client.start_run, old.job_id)
        assert copying.wait(60)
        answers = [server.http.delete(f"runs/{old.job_id}{rest}") for rest in ("", "/checkpoints/final")]
        may_go_on.set()
    assert all("is starting from" in refusal(answer, 409) for answer in answers)
    assert old.delete() > 0
    assert heir.result().terminate().state == "succeeded"


@pytest.mark.parametrize(("lora", "step"), [(True, "load_adapter"), (False, "ready"), (False, "generate")])
def test_a_checkpoint_that_is_deleted_under_a_sample_is_not_found(server, llama, monkeypatch, lora, step):
    if not isinstance(server, LightServer):
        pytest.skip("only a server in this process can be held up at that moment")
    run = trained(server, llama, lora=lora)
    folder, carry_out = run.terminate().checkpoints["a b+c"], getattr(Pool, step)

    async def after_the_deletion(*arguments, **options):
        await asyncio.to_thread(run.delete_checkpoint, "a b+c")
        return await carry_out(*arguments, **options)

    monkeypatch.setattr(Pool, step, after_the_deletion)
    assert "deleted" in refusal(server.chat(folder), 404)


@pytest.mark.parametrize(
    ("module", "step"),
    [(shutil, "copytree"), (starting_weights, "check_adapter"), (starting_weights, "fingerprint")],
)
def test_a_checkpoint_that_goes_while_a_run_reads_it_is_named(server, llama, monkeypatch, module, step):
    """As when it expires, or is deleted under a `load_state`: neither waits for the reader."""
    if not isinstance(server, LightServer):
        pytest.skip("only a server in this process can be held up at that moment")
    folder, carry_out = trained(server, llama).terminate().checkpoints["a b+c"], getattr(module, step)

    def after_the_deletion(*arguments, **options):
        shutil.rmtree(folder)
        return carry_out(*arguments, **options)

    monkeypatch.setattr(module, step, after_the_deletion)
    assert "deleted while it was read" in refusal(server.grpo("initialize", model=folder), 400)


def test_a_mistyped_name_leaves_an_older_storage_as_it_is(tmp_path):
    with tarfile.open(ARCHIVES[2]) as files:
        files.extractall(tmp_path, filter="data")
    assert "there is no run" in arbor_command("delete", "typo", "--storage", tmp_path / "storage").stderr
    assert json.loads(arbor_command("runs", "--json", "--storage", tmp_path / "storage").stdout)
    with closing(sqlite3.connect(tmp_path / "storage" / "arbor.db")) as sql:
        assert sql.execute("PRAGMA user_version").fetchone() == (3,)


def test_jobs_and_tinker_runs_are_deleted_too(server, llama):
    job = finished(server, submit(server, llama, demonstrations(2), n_epochs=1))
    with connect(server.url) as service:
        train(client := create(service, llama), 0)
        client.save_weights_for_sampler("kept").result()
        server.client.get_run(client.model_id).delete_checkpoint("sampler_weights-kept")
        assert not service.create_rest_client().list_checkpoints(client.model_id).result().checkpoints

    async def delete(run_id):
        async with arbor.AsyncClient(server.url) as client, await client.get_run(run_id) as run:
            await run.cancel()
            return await run.delete()

    for run_id in (job.id, client.model_id):
        assert asyncio.run(delete(run_id)) > 0
        assert not rows_of(server.storage, run_id)
    assert job.id not in [each.id for each in server.openai.fine_tuning.jobs.list()]


def test_a_run_whose_folder_was_removed_by_hand_is_no_model_and_can_be_deleted(server, llama):
    (run := trained(server, llama)).terminate()
    shutil.rmtree(server.storage / "runs" / run.job_id)
    assert run.job_id not in models(server)
    assert run.delete() == 0
    assert not rows_of(server.storage, run.job_id)


def test_a_user_deletes_only_their_own(server_type, tmp_path, llama, monkeypatch):
    with server_type(tmp_path, {"api_keys": {"alice": "a-key", "bob": "b-key"}}, "a-key") as server:
        (run := trained(server, llama)).terminate()
        for route in (f"runs/{run.job_id}", f"runs/{run.job_id}/checkpoints/final"):
            assert "there is no run" in refusal(
                server.http.delete(route, headers={"X-API-Key": "b-key"}), 404
            )
        monkeypatch.setenv("ARBOR_API_KEY", "b-key")
        assert "there is no run" in arbor_command("delete", run.job_id, "--url", server.url).stderr
        assert list(run.status().checkpoints) == ["a b+c", "final"]


@pytest.fixture(scope="module")
def stopped(server_type, tmp_path_factory, llama):
    """A storage without a server, and its one run, which is live."""
    with server_type(tmp_path_factory.mktemp("stopped")) as server:
        return server.storage, trained(server, llama, name="mine").job_id


def test_the_command_needs_no_server_and_takes_no_guess(stopped, tmp_path):
    storage, run_id = shutil.copytree(stopped[0], tmp_path / "storage"), stopped[1]

    def delete(*words):
        return arbor_command("delete", *words, "--storage", storage)

    assert "give a whole id or name" in delete("mine", run_id[:-1], "--cancel").stderr
    assert "has not ended; add --cancel" in delete("mine").stderr
    assert "the checkpoint a b+c of" in delete(run_id, "--checkpoint", "a b+c").stdout
    assert delete("mine", "--cancel").stdout.startswith(f"Deleted {run_id}, which frees")
    assert (size_on_disk(storage / "runs"), rows_of(storage, run_id)) == (0, 0)


DIES = """
import os, sys
from arbor.cli import app
from arbor.store import folders
next_call = dict(hidden=(folders, "_sync"), forgotten=(folders.Folders, "remove"), moved=(folders, "discard"))
setattr(*next_call[sys.argv[1]], lambda *_: os._exit(9))
app(sys.argv[2:])
"""


@pytest.mark.parametrize("moment", ["hidden", "forgotten", "moved"])
@pytest.mark.parametrize("words", [["--cancel"], ["--checkpoint", "a b+c"]], ids=["run", "checkpoint"])
def test_after_a_crash_midway_it_is_whole_or_gone(server_type, stopped, tmp_path, words, moment):
    storage, run_id = shutil.copytree(stopped[0], tmp_path / "storage"), stopped[1]
    saved = storage / "runs" / run_id / "checkpoints" / "a b+c"
    size, command = size_on_disk(saved), [moment, "delete", run_id, *words, "--storage", str(storage)]
    assert subprocess.run([sys.executable, "-c", DIES, *command]).returncode == 9
    with server_type(tmp_path) as server:
        listed = [folder for state in server.client.list_runs() for folder in state.checkpoints.values()]
        assert (listed, size_on_disk(saved)) == (([str(saved)], size) if moment == "hidden" else ([], 0))
        assert len(server.client.list_runs()) == len(list(storage.glob("runs/*")))
        assert not [*storage.rglob("*.deleted"), *storage.glob("staging/*")]


@pytest.mark.faults
def test_a_run_can_be_deleted_from_a_full_disk(tmp_path, llama):
    with Server(tmp_path, wrapper=small_disk(tmp_path / "storage")) as server:
        (run := trained(server, llama)).terminate()
        with pytest.raises(OSError, match="No space"):
            Path(seen_from(server, server.storage), "filler").write_bytes(bytes(2**24))
        freed = run.delete()
        assert shutil.disk_usage(seen_from(server, server.storage)).free > freed / 2
        assert server.client.list_runs() == []
