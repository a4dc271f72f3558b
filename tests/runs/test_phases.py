"""A run's phases, on a server within this process, where each can be seen and held."""

import asyncio
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from arbor import ArborError
from arbor.errors import StorageFull
from arbor.runs.journal import Journal
from arbor.runs.phases import TRANSITIONS, Lifecycle, Phase
from arbor.runs.trainer_lease import TrainerLease
from tests.jobs import finished, preferences, submit
from tests.light_server import LightServer
from tests.servers import eventually, frozen, ok, post_fixed, refusal
from tests.tinkering import ADAM, connect, create, lesson

LORA = {"lora": True, "groups_per_step": 1}
AWAKEN = [Phase.WAKING, Phase.LOADING, Phase.SERVING]
PARK = [Phase.DRAINING, Phase.RELEASING, Phase.PARKED]


@pytest.fixture
def server(tmp_path):
    with LightServer(tmp_path, {"limits": {"models": 1}}) as server:
        yield server


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as threads:
        yield threads


@pytest.fixture(autouse=True)
def histories(monkeypatch):
    """Each lifecycle notes the phases that it enters."""
    on = Lifecycle.on

    def noting(self, event):
        before = self.phase
        on(self, event)
        vars(self).setdefault("history", []).extend([self.phase] if self.phase is not before else [])

    monkeypatch.setattr(Lifecycle, "on", noting)


class Watched:
    """A run, by its client and from inside its server."""

    def __init__(self, server, client_run):
        self.server, self.run = server, client_run
        self.inner = server.services.runs.find(client_run.job_id, None)
        self.history = self.inner._lifecycle.history

    def reaches(self, phase):
        eventually(lambda: self.inner.phase is phase)

    def let_park(self):
        self.server.call(self.inner.start_parking)

    def train(self, number):
        ok(post_fixed(self.server, self.run, number))
        return self.run.update_model()


@pytest.fixture
def watched(server, llama):
    return Watched(server, server.client.start_run(llama, **LORA))


@pytest.fixture
def slow_release(monkeypatch):
    """Runs stay in RELEASING until this event is set."""
    allowed, release = threading.Event(), TrainerLease.release

    async def held(self):
        await asyncio.to_thread(allowed.wait, 60)
        await release(self)

    monkeypatch.setattr(TrainerLease, "release", held)
    yield allowed
    allowed.set()


def test_every_phase_can_be_reached_and_only_two_are_final():
    assert TRANSITIONS.keys() == set(Phase) == {to for moves in TRANSITIONS.values() for to in moves.values()}
    for phase, moves in TRANSITIONS.items():
        assert {Phase.STOPPED, Phase.ENDED} <= set(moves.values()) or phase in (Phase.STOPPED, Phase.ENDED)


def test_the_diagram_in_the_docs_has_the_transitions():
    page = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
    drawn = set(re.findall(r"(\w+) --> (\w+): (\w+)", page))
    real = {(old.name, new.name, event.name) for old in Phase for event, new in TRANSITIONS[old].items()}
    assert drawn == {move for move in real if move[1] not in ("STOPPED", "ENDED", "BLOCKED")} | {
        ("WAKING", "BLOCKED", "FAILED"),
        ("SERVING", "BLOCKED", "FAILED"),
    }


def test_a_run_wakes_parks_wakes_again_and_ends(server, watched):
    watched.train(0)
    watched.let_park()
    watched.reaches(Phase.PARKED)
    assert (watched.run.status().state, watched.inner.record.saved_step) == ("parked", 1)
    eventually(lambda: not server.has_children())
    assert (watched.train(1).policy_version, watched.run.terminate().state) == (2, "succeeded")
    assert watched.history == [*AWAKEN, *PARK, *AWAKEN, Phase.RELEASING, Phase.PARKED, Phase.ENDED]
    assert list(server.services.model_names._policies.idle()) == [watched.run.job_id], (
        "its workers go on serving"
    )


def test_a_sample_while_it_drains_keeps_its_devices(server, watched):
    watched.train(0)
    with frozen(*(trainers := server.children("arbor.trainer"))):
        watched.let_park()
        assert watched.run.sample("hello", max_tokens=1)[0].policy_version == 1
    assert watched.train(1).policy_version == 2
    assert watched.history == [*AWAKEN, Phase.DRAINING, Phase.SERVING]
    assert server.children("arbor.trainer") == trainers


def test_a_group_while_it_releases_wakes_it_again(server, watched, slow_release):
    watched.let_park()
    watched.reaches(Phase.RELEASING)
    assert watched.run.status().state == "running"
    ok(post_fixed(server, watched.run, 0))
    slow_release.set()
    assert watched.run.update_model().policy_version == 1
    assert watched.history == [*AWAKEN, Phase.DRAINING, Phase.RELEASING, *AWAKEN]


def test_busy_devices_block_a_run_until_they_are_free_and_every_caller_is_told(
    server, watched, llama, threads
):
    other = server.client.start_run(llama, groups_per_step=1)
    assert watched.inner.phase is Phase.PARKED
    for answer in threads.map(lambda _: server.chat(watched.run.model), range(4)):
        assert "limits.models" in refusal(answer, 409)
    ok(post_fixed(server, watched.run, 0))
    watched.reaches(Phase.BLOCKED)
    state = watched.run.status()
    assert (state.state, "limits.models" in state.error) == ("queued", True)
    other.cancel()
    eventually(lambda: watched.run.status().policy_version == 1)  # No call wakes it.
    assert watched.run.status().error is None


def hold_in(phase, server, watched, llama, threads):
    """Returns the trainers that are frozen to keep it there."""
    if phase in (Phase.PARKED, Phase.BLOCKED):
        server.client.start_run(llama)
    if phase is Phase.BLOCKED:
        refusal(server.chat(watched.run.model), 409)
    if phase is Phase.LOADING:
        server.client.start_run(llama, **LORA)  # It keeps the trainer alive.
        watched.let_park()
        watched.reaches(Phase.PARKED)
    if phase is Phase.DRAINING:
        watched.train(0)
    for trainer in (trainers := server.children("arbor.trainer")):
        trainer.suspend()
    if phase is Phase.LOADING:
        ok(post_fixed(server, watched.run, 0))
    if phase is Phase.DRAINING:
        watched.let_park()
    watched.reaches(phase)
    return trainers


HELD = [Phase.PARKED, Phase.BLOCKED, Phase.LOADING, Phase.SERVING, Phase.DRAINING]


@pytest.mark.parametrize("phase", HELD, ids=lambda phase: phase.name)
def test_a_run_can_be_cancelled_in_any_phase_without_its_trainers_help(
    server, watched, llama, threads, phase
):
    hold_in(phase, server, watched, llama, threads)
    assert watched.run.cancel().state == "cancelled"
    assert watched.inner.phase is Phase.ENDED


@pytest.mark.parametrize("phase", HELD, ids=lambda phase: phase.name)
def test_a_run_that_is_stopped_in_any_phase_goes_on_with_the_next_server(
    server, watched, llama, threads, phase
):
    hold_in(phase, server, watched, llama, threads)
    steps = watched.run.status().step
    assert server.kill() == []
    assert watched.inner.phase is Phase.STOPPED
    server.start()
    assert watched.train(5).policy_version == steps + 1


def test_a_terminating_run_takes_no_group_until_its_final_checkpoint_has_failed(server, watched, threads):
    (obstacle := server.storage / "runs" / watched.run.job_id / "checkpoints").parent.mkdir(
        parents=True, exist_ok=True
    )
    obstacle.touch()
    with frozen(*server.children("arbor.trainer")):
        ok(post_fixed(server, watched.run, 0))
        ending = threads.submit(watched.run.terminate)
        eventually(lambda: watched.inner._requests.termination)
        assert "terminated" in refusal(post_fixed(server, watched.run, 1), 409)
    with pytest.raises(ArborError, match="saving the checkpoint final failed"):
        ending.result()
    assert (watched.train(1).policy_version, watched.history) == (2, AWAKEN)


def test_a_full_disk_at_the_last_moment_of_terminate_fails_only_its_caller(watched, monkeypatch):
    def full(journal, state, client_error):
        raise StorageFull("the disk is full")

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "end", full)
        assert "the disk is full" in refusal(watched.server.grpo("terminate", job_id=watched.run.job_id), 507)
    assert watched.history == AWAKEN
    assert watched.run.terminate().state == "succeeded"


def test_terminate_does_not_claim_a_final_checkpoint_when_a_tinker_session_ends_the_run_first(
    server, llama, threads
):
    client = create(service := connect(server.url), llama)
    inner = server.services.runs.find(client.model_id, None)
    with frozen(*server.children("arbor.trainer")):
        client.forward_backward(lesson(0), "cross_entropy")
        eventually(lambda: inner.record.has_backlog)
        terminating = threads.submit(server.grpo, "terminate", job_id=client.model_id)
        eventually(lambda: inner._requests.termination)
        service.close("success").result()
    assert "was terminated" in refusal(terminating.result(), 409)


def test_a_job_whose_final_checkpoint_cannot_be_saved_fails(server, watched, llama):
    with frozen(*server.children("arbor.trainer")):
        job = submit(server, llama, preferences(1), "dpo", n_epochs=1)
        (server.storage / "runs" / job.id / "checkpoints").touch()
    assert "saving the checkpoint final failed" in finished(server, job, "failed").error.message


def test_a_tinker_session_that_has_finished_ends_its_run_even_after_a_restart(server, llama):
    client = create(service := connect(server.url), llama)
    run = server.client.get_run(client.model_id)
    with frozen(*server.children("arbor.trainer")):
        client.forward_backward(lesson(0), "cross_entropy")
        client.optim_step(ADAM)
        eventually(lambda: run.status().step == 1)
        service.close("success").result()
        server.kill()
    server.start()
    state = eventually(lambda: (state := run.status()).state != "running" and state)
    assert (state.state, state.policy_version, state.checkpoints) == ("succeeded", 1, {})
