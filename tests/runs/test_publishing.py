"""Full weights reach the workers through memory, and are on the disk once their run stops publishing."""

import errno
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from arbor.protocol.episodes import EpisodeName
from arbor.store import shared_memory
from arbor.store.folders import Folders
from arbor.store.shared_memory import MemoryFolder
from arbor.trainer.operations import Rank
from arbor.trainer.policies import FullPolicy
from arbor.worker.scheduler import Scheduler
from tests import tiny
from tests.light_server import LightServer
from tests.servers import eventually, greedy_reply, ok, post_fixed, same_weights, weights_in

pytestmark = pytest.mark.skipif(not shared_memory.SHARED_MEMORY.is_dir(), reason="there is no shared memory")


def in_memory(storage):
    links = shared_memory.SHARED_MEMORY.glob("arbor-weights-*/")
    return [each for each in links if (each / "storage").resolve() == storage]


@pytest.mark.parametrize(("wanted", "removed"), [(True, False), (True, True), (False, False)])
def test_two_versions_are_in_memory_while_the_run_lives_and_none_afterwards(tmp_path, llama, wanted, removed):
    with LightServer(tmp_path, {"inference": {"publish_in_memory": wanted}}) as server:
        run = server.client.start_run(llama, lora=False, groups_per_step=1, learning_rate=1e-2)
        for number in range(3):
            ok(post_fixed(server, run, number))
        run.update_model()
        version = server.storage / "runs" / run.job_id / "versions" / "3"
        assert (version / "model.safetensors").is_symlink() == wanted
        eventually(lambda: len(in_memory(server.storage)) == 2 * wanted)
        _, served = greedy_reply(server, run.model)
        if removed:  # As systemd does when the user logs out.
            for folder in in_memory(server.storage):
                shutil.rmtree(folder)
        final = run.terminate().checkpoints["final"]
        eventually(lambda: not in_memory(server.storage))
        assert not any(map(Path.is_symlink, version.iterdir()))
        assert all(tensor.equal(weights_in(final)[name]) for name, tensor in weights_in(version).items())
        assert greedy_reply(server, run.model)[1] == pytest.approx(served, abs=1e-4)


def test_a_version_that_goes_to_the_disk_frees_the_memory_and_a_cancelled_run_keeps_its_last(
    tmp_path, llama, monkeypatch
):
    new_folder, has_room = MemoryFolder.create, iter([True, False, True])
    monkeypatch.setattr(MemoryFolder, "create", lambda *args: new_folder(*args) if next(has_room) else None)
    with LightServer(tmp_path) as server:
        run = server.client.start_run(llama, lora=False, groups_per_step=1)
        for number, count in enumerate([1, 0, 1]):
            ok(post_fixed(server, run, number))
            run.update_model()
            eventually(lambda count=count: len(in_memory(server.storage)) == count)
        _, served = greedy_reply(server, run.model)
        run.cancel()
        eventually(lambda: not in_memory(server.storage))
        assert greedy_reply(server, run.model)[1] == pytest.approx(served, abs=1e-4)
        assert weights_in(server.storage / "runs" / run.job_id / "versions" / "3")


def served_file(server, run):
    version = server.storage / "runs" / run.job_id / "versions" / str(run.update_model().policy_version)
    return (version / "model.safetensors").stat().st_ino, (version / "config.json").stat().st_mtime_ns


@pytest.mark.parametrize("kind", ["llama", "gpt2", "qwen2_moe", "qwen3_5_text"])
@pytest.mark.parametrize("bf16", [False, True])
def test_later_versions_overwrite_two_files_with_the_trainers_weights(tmp_path, tiny_model, kind, bf16):
    with LightServer(tmp_path, {"dtype": "bfloat16" if bf16 else "float32"}) as server:
        run = server.client.start_run(tiny_model(kind), lora=False, groups_per_step=1, learning_rate=1e-2)
        files = [ok(post_fixed(server, run, number)) and served_file(server, run) for number in range(5)]
        assert files == [files[0], files[1]] * 2 + [files[0]]
        assert files[0] != files[1]
        versions = server.storage / "runs" / run.job_id / "versions"
        assert not (versions / "3").exists()
        served, trained = weights_in(versions / "5"), weights_in(run.checkpoint("now"))
        assert served.keys() == trained.keys()
        assert all(tensor.equal(trained[name].to(tensor.dtype)) for name, tensor in served.items())


def test_publishing_goes_on_after_shared_memory_was_emptied(tmp_path, llama):
    with LightServer(tmp_path) as server:
        run = server.client.start_run(llama, lora=False, groups_per_step=1, learning_rate=1e-2)
        for number in range(6):
            ok(post_fixed(server, run, number))
            run.update_model()
            for folder in in_memory(server.storage) if number == 2 else []:
                shutil.rmtree(folder)
        ok(server.chat(run.model))
        assert same_weights(server.storage / "runs" / run.job_id / "versions" / "6", run.checkpoint("now"))
        assert not any("saved state" in each for each in run.status().warnings)


def check_only_a_training_rollout_spans_versions(server, run, is_sampling):
    """Publishing leaves a long rollout of Arbor's loop running, but waits for any other reply."""
    long = {"max_tokens": 1000, "ignore_eos": True}
    for headers, spans in [({"X-Arbor-Episode": EpisodeName.for_training(0, 0)}, True), ({}, False)]:
        with ThreadPoolExecutor() as threads:
            reply = threads.submit(server.chat, run.model, headers, **long)
            eventually(is_sampling)
            ok(post_fixed(server, run, version := run.status().policy_version))
            assert run.update_model().policy_version == version + 1
            assert eventually(is_sampling, seconds=5) if spans else not is_sampling()
            versions = server.storage / "runs" / run.job_id / "versions"
            eventually(lambda folder=versions: len(list(folder.iterdir())) == 1, seconds=2)
            assert (
                ok(reply.result())["policy_version"],
                ok(reply.result())["usage"]["completion_tokens"],
            ) == (version, 1000)


def test_only_a_training_rollout_spans_versions(tmp_path, llama, monkeypatch):
    step, running = Scheduler._step, []

    def slow_step(scheduler):
        step(scheduler)
        running[:] = [None] * scheduler.running
        time.sleep(0.002 * bool(running))

    monkeypatch.setattr(Scheduler, "_step", slow_step)
    with LightServer(tmp_path) as server:
        run = server.client.start_run(llama, lora=False, groups_per_step=1, learning_rate=1e-2)
        check_only_a_training_rollout_spans_versions(server, run, lambda: bool(running))


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize("ranks_exit", [False, True], ids=["whole", "as if sharded"])
def test_a_version_goes_to_the_disk_if_the_memory_fills_while_it_is_written(
    tmp_path, llama, monkeypatch, ranks_exit
):
    write = FullPolicy.write_weights

    def write_until_full(policy, folder, exact):
        write(policy, folder, exact)
        if folder.parent.name.startswith("arbor-weights-"):
            no_space()

    monkeypatch.setattr(FullPolicy, "write_weights", write_until_full)
    monkeypatch.setattr(Rank, "is_collective", lambda *_: ranks_exit)
    with LightServer(tmp_path) as server:
        run = server.client.start_run(llama, lora=False, groups_per_step=1)
        ok(post_fixed(server, run, 1))
        assert run.update_model().policy_version == 1
        assert weights_in(server.storage / "runs" / run.job_id / "versions" / "1")
        assert not in_memory(server.storage)
        assert len(server._site.children) == 2 + ranks_exit


def test_a_folder_that_the_memory_has_no_room_to_finish_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(shared_memory, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(Path, "symlink_to", no_space)
    assert MemoryFolder.create(Folders(tmp_path), 1) is None
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("since", ["nothing", "reboot", "move"])
def test_what_a_killed_server_left_in_memory_is_moved_to_the_disk(tmp_path, llama, since):
    root = tmp_path / "storage"
    (version := Folders(root).version("run", 1)).mkdir(parents=True)
    memory, half_written = (MemoryFolder.create(Folders(root), 1) for _ in range(2))
    shutil.copytree(llama, memory.weights, dirs_exist_ok=True)
    memory.link_from(version, version)
    half_written.unlock()
    memory.delete() if since == "reboot" else memory.unlock()
    folders = Folders(root.rename(tmp_path / "moved") if since == "move" else root)
    folders.tidy()
    shared_memory.tidy(folders)
    assert not in_memory(root)
    if since == "reboot":
        assert not version.exists()
    else:
        assert tiny.load(folders.version("run", 1)).lm_head.weight.equal(tiny.load(llama).lm_head.weight)


def test_a_server_frees_the_memory_of_deleted_storages_but_of_no_other(tmp_path):
    roots = {name: tmp_path / name for name in ("deleted", "killed", "in another container", "own")}
    for name in ("killed", "own"):
        (roots[name] / "runs").mkdir(parents=True)
    memory = {name: MemoryFolder.create(Folders(root), 1) for name, root in roots.items() if name != "own"}
    memory["deleted"].unlock()
    memory["killed"].unlock()
    shared_memory.tidy(Folders(roots["own"]))
    assert [name for name, root in roots.items() if in_memory(root)] == ["killed", "in another container"]
    memory["in another container"].delete()
    shared_memory.tidy(Folders(roots["killed"]))


def test_weights_that_do_not_fit_go_to_the_disk(tmp_path):
    assert MemoryFolder.create(Folders(tmp_path), shutil.disk_usage(shared_memory.SHARED_MEMORY).free) is None


def test_a_run_that_is_cancelled_after_a_reboot_keeps_its_saved_state(tmp_path, llama):
    with LightServer(tmp_path, {"timeouts": {"idle": 1}}) as server:
        run = server.client.start_run(llama, groups_per_step=1, learning_rate=1e-3)
        ok(post_fixed(server, run, 1))
        eventually(lambda: not server.has_children())  # Parking has saved its state.
        saved = weights_in(server.storage / "runs" / run.job_id / "state" / "1")
        ok(post_fixed(server, run, 2))
        run.update_model()
        server.kill()
        shutil.rmtree(server.storage / "runs" / run.job_id / "versions" / "2")  # As its memory is then gone.
        server.start()
        (kept,) = map(weights_in, run.cancel().checkpoints.values())
        assert all(kept[name].equal(saved[name]) for name in saved)
