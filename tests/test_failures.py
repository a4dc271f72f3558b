"""Children that die, and servers that stop."""

import itertools
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from arbor import ArborError
from tests.servers import Server, eventually, greedy_reply, is_gone, ok, post_group, refusal


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("failures")) as server:
        yield server


def test_a_child_that_cannot_start_fails_the_run_with_the_real_cause(own_server, llama, tmp_path):
    broken = shutil.copytree(llama, tmp_path / "broken")
    weights = load_file(broken / "model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, broken / "model.safetensors")
    assert "model.norm.weight" in refusal(own_server.grpo("initialize", model=str(broken), lora=True), 400)
    newest = own_server.client.list_runs()[0]
    assert newest.state == "failed"
    assert "model.norm.weight" in newest.error
    eventually(lambda: not own_server.process.children())


def test_children_that_cannot_even_be_spawned_hang_nobody(own_server, tiny_model):
    logs = own_server.storage / "logs"
    shutil.rmtree(logs, ignore_errors=True)
    logs.touch()
    try:
        assert "logs" in refusal(own_server.chat(tiny_model("qwen3")), 500)
        assert "logs" in refusal(own_server.grpo("initialize", model=str(tiny_model("qwen3"))), 500)
    finally:
        logs.unlink()
    assert not any(run.state == "starting" for run in own_server.client.list_runs())


def test_a_trainer_that_dies_fails_its_run_and_no_caller_hangs(own_server, llama):
    run = own_server.client.start_run(llama, lora=True, groups_per_step=1)
    samples = run.sample("hello", n=2, max_tokens=2)
    (victim,) = own_server.children("arbor.trainer")
    victim.suspend()
    run.step(samples, [0, 1])
    with ThreadPoolExecutor(3) as threads:
        waiting = [threads.submit(run.update_model), threads.submit(run.checkpoint, "best")]
        waiting.append(threads.submit(run.terminate))
        assert run.status().state == "running"
        victim.kill()
        for call in waiting:
            with pytest.raises(ArborError, match=r"(?s)failed: the trainer .*SIGKILL"):
                call.result(timeout=60)
    assert run.status().state == "failed"
    eventually(lambda: not own_server.children("arbor.trainer"))


def test_a_worker_that_cannot_start_is_tried_on_three_ports_and_its_last_words_are_reported(tmp_path, llama):
    script = f'echo "$@" >> {tmp_path}/tries; echo "CUDA error: no kernel image"; exit 3'
    inference = {"engine": "sglang", "command": ["sh", "-c", script, "sh"], "args": ["--page-size", 4]}
    with Server(tmp_path, {"inference": inference}) as server:
        message = refusal(server.grpo("initialize", model=llama, lora=True), 500)
        assert message.startswith("the worker exited with status 3")
        assert message.endswith("CUDA error: no kernel image")
        assert server.client.list_runs()[0].error == message
    tries = [dict(itertools.pairwise(line.split())) for line in (tmp_path / "tries").read_text().splitlines()]
    assert (
        len({flags["--port"] for flags in tries}) == len({flags["--admin-api-key"] for flags in tries}) == 3
    )
    assert {flags["--page-size"] for flags in tries} == {"4"}


def test_a_killed_server_leaves_no_process_and_its_runs_can_be_read_and_sampled(tmp_path, llama):
    with Server(tmp_path) as server:
        finished, live = (server.client.start_run(llama, lora=True, learning_rate=1e-2) for _ in range(2))
        post_group(finished)
        state, reply = finished.terminate(), greedy_reply(server, finished.model)
        post_group(live)

        command = server.children("arbor.trainer")[0].cmdline()
        sockets = Path(command[command.index("--address") + 1].removeprefix("ipc://"))
        assert stat.S_IMODE(sockets.stat().st_mode) == 0o700
        assert sorted(socket.name for socket in sockets.iterdir()) == ["command-0", "data-0", "status"]

        # With its own guard frozen, the server's children have only themselves to rely on.
        descendants, guard = server.process.children(recursive=True), server.process.parent()
        guard.suspend()
        server.process.kill()
        try:
            eventually(lambda: all(map(is_gone, descendants)), seconds=15)
        finally:
            guard.resume()
        shutil.rmtree(sockets)

    with Server(tmp_path) as server:
        assert server.client.get_run(finished.job_id).status() == state
        assert greedy_reply(server, finished.model) == (reply[0], pytest.approx(reply[1], abs=1e-5))
        interrupted = ok(server.grpo("status", job_id=live.job_id))
        assert (interrupted["state"], interrupted["groups"]["accepted"]) == ("failed", 1)
        assert "server stopped" in interrupted["error"]
