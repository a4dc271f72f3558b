"""Workers and trainers start as forks of one process, and depend on it for nothing else."""

import sys

import pytest

from tests.servers import Server, eventually, frozen, is_gone, ok, post_group

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")


def fork_server_of(server):
    (found,) = server.children("arbor.processes.fork_server")
    return found


def test_forks_outlive_the_fork_server(tmp_path, llama):
    with Server(tmp_path) as server:
        run = server.client.start_run(llama, lora=True, groups_per_step=1)
        forks, (worker,) = fork_server_of(server), server.workers()
        (trainer,) = server.children("arbor.trainer")
        assert {each.parent().parent() for each in (worker, trainer)} == {forks}

        forks.kill()
        post_group(run)
        assert run.update_model().policy_version == 1
        assert not any(map(is_gone, [worker, trainer]))

        worker.kill()  # Its successors start in the usual way.
        post_group(run)
        assert run.update_model().policy_version == 2
        assert is_gone(trainer)
        assert server.kill() == []


@pytest.mark.faults
def test_a_start_that_the_fork_server_never_answers_ends_at_its_deadline(tmp_path, llama):
    with Server(tmp_path, {"timeouts": {"start": 2}}) as server:
        with frozen(fork_server_of(server)):
            assert "timeouts.start" in server.chat(llama).text
        eventually(lambda: server.chat(llama).status_code == 200)
        assert len(server.workers()) == 1


@pytest.mark.faults
def test_a_worker_that_needs_another_allocator_is_no_fork(tmp_path, llama):
    with Server(tmp_path, wrapper=["env", "PYTORCH_ALLOC_CONF=expandable_segments:True"]) as server:
        ok(server.chat(llama))
        (worker,) = server.workers()
        assert worker.parent().parent() == server.process
        assert "PYTORCH_ALLOC_CONF" not in worker.environ()
