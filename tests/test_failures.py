"""Children that die, and servers that stop."""

import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from arbor import ArborError
from tests.servers import Server, eventually, greedy_reply, is_gone, ok, post_group, refusal


@pytest.fixture(scope="module")
def own_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("failures")) as server:
        yield server


def test_a_child_that_cannot_start_fails_the_run_with_the_real_cause(own_server, llama, tmp_path):
    broken = shutil.copytree(llama, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes(b"not weights")
    assert "SafetensorError" in refusal(own_server.grpo("initialize", model=str(broken), lora=True), 500)
    newest = own_server.client.list_runs()[0]
    assert newest.state == "failed"
    assert "SafetensorError" in newest.error
    eventually(lambda: not own_server.process.children())


@pytest.mark.parametrize("child", ["trainer", "worker"])
def test_a_child_that_dies_fails_its_run_and_no_caller_hangs(own_server, llama, child):
    run = own_server.client.start_run(llama, lora=True, groups_per_step=1)
    samples = run.sample("hello", n=2, max_tokens=2)
    (victim,) = own_server.children(f"arbor.{child}")
    victim.suspend()
    run.step(samples, [0, 1])
    with ThreadPoolExecutor(3) as threads:
        waiting = [threads.submit(run.update_model), threads.submit(run.checkpoint, "best")]
        waiting.append(threads.submit(run.terminate))
        assert run.status().state == "running"
        victim.kill()
        for call in waiting:
            with pytest.raises(ArborError, match=f"(?s)failed: the {child} .*SIGKILL"):
                call.result(timeout=60)
    assert run.status().state == "failed"
    eventually(lambda: not own_server.children("arbor.trainer"))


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
