"""A name means one experiment: one set of weights and options, one client, and one way to measure."""

import shutil
import subprocess
import sys
import threading
import time

import pytest

import arbor
from tests import tiny
from tests.client.test_train import noise, tasks_trained
from tests.servers import eventually, post_group

SMALL = {"steps": 1, "group_size": 2, "groups_per_step": 1, "max_completion_length": 4, "max_staleness": 0}
ROWS = [{"prompt": "hi"}]


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


@pytest.fixture
def train(server, llama, request):
    return lambda *arguments, model=llama, **options: arbor.train(
        model, *arguments, client=server.client, **SMALL | {"name": request.node.name} | options
    )


def test_a_name_is_tied_to_the_weights_and_not_to_what_was_typed(train, llama, tmp_path, monkeypatch):
    shutil.copytree(llama, tmp_path / "one" / "model")
    tiny.make_model(tmp_path / "two" / "model", seed=1)
    monkeypatch.chdir(tmp_path / "one")
    first = train([0], noise, model="./model")
    monkeypatch.chdir(tmp_path / "two")
    with pytest.raises(arbor.ArborError, match="has other weights"):
        train([0], noise, model="./model", steps=2)
    assert train([0], noise, model="../one/model", steps=2).job_id == first.job_id


def test_a_checkpoint_that_was_saved_again_is_another_start(train, start_run):
    run = start_run()
    post_group(run)
    train([0], noise, model=run.checkpoint("latest"))
    post_group(run)
    with pytest.raises(arbor.ArborError, match="has other weights"):
        train([0], noise, model=run.checkpoint("latest"), steps=2)


def test_options_that_a_later_call_leaves_out_do_not_stay_in_force(server, train, llama):
    first = train([0], noise, beta=0.1, teacher=llama, micro_batch_tokens=512)
    for steps, options in enumerate([{"beta": 0.1}, {"teacher": llama}], 2):
        assert train([0], noise, steps=steps, **options).job_id == first.job_id
        state = server.client.get_run(first.job_id).status()
        assert bool(state.options["beta"]) == ("beta" in options)
        assert bool(state.options["teacher"]) == ("teacher" in options) == ("teacher_kl" in state.metrics)
    assert [change["step"] for change in state.changes] == [1, 2]


def reward_of(constant):
    def reward(completions, **_):
        return [constant + number / 100 for number in range(len(completions))]

    return reward


@pytest.mark.parametrize(
    "change", [{"reward": reward_of(1)}, {"reward_weights": [0.2]}], ids=["code", "weights"]
)
def test_scores_begin_afresh_when_they_are_measured_differently(server, train, change):
    assert train(ROWS, reward=reward_of(5), validation=ROWS).scores == {0: 5, 1: 5}
    assert train(ROWS, reward=reward_of(5), validation=ROWS, steps=2).scores == {0: 5, 1: 5, 2: 5}
    result = train(ROWS, **{"reward": reward_of(5)} | change, validation=ROWS, steps=3)
    assert result.scores == {2: 1, 3: 1}
    assert server.client.sample(result.model, "hi", max_tokens=1)[0].policy_version == 3
    state = server.client.get_run(result.job_id).status()
    assert (state.best_evaluation["value"], "best-2" in state.checkpoints) == (1, True)


def test_a_script_that_dies_between_saving_the_best_and_its_evaluation_loses_neither(train, monkeypatch):
    def dies_at_version_one(job_id, version, *more, **series):
        if version == 1:
            scores[1] = -5  # Sampling is noisy, so another validation would not give the same score.
            raise SystemError("killed")
        return add_evaluation(job_id, version, *more, **series)

    def rollout(task, episode):
        sample = episode.sample("hi")
        return scores[sample.policy_version] if episode.is_validation else sample.logprobs[0]

    scores = [-1, 0, -1]
    add_evaluation, options = (
        arbor.AsyncRun.add_evaluation,
        {"validation": [0], "validate_every": 1, "steps": 2},
    )
    with monkeypatch.context() as patch, pytest.raises(SystemError):  # noqa: PT012
        patch.setattr(arbor.AsyncRun, "add_evaluation", dies_at_version_one)
        train([0], rollout, **options)
    assert train([0], rollout, **options).scores == {0: -1, 1: 0, 2: -1}


def test_a_second_script_under_the_name_is_refused_while_the_first_lives(train):
    began, released, results = threading.Event(), threading.Event(), []

    def waits(task, episode):
        began.set()
        released.wait(60)
        return noise(task, episode)

    (first := threading.Thread(target=lambda: results.append(train([0], waits)), daemon=True)).start()
    began.wait()
    try:
        with pytest.raises(arbor.ArborError, match="in use by another script"):
            train([0], noise)
    finally:
        released.set()
    first.join()
    assert train([0], noise, steps=2).job_id == results[0].job_id


@pytest.mark.parametrize("checkpoint", ["final", "checkpoint-1"])
def test_a_checkpoint_carries_the_loops_place_in_the_data(server, train, checkpoint):
    options = {"steps": 2, "groups_per_step": 3, "group_size": 3, "seed": 5, "max_replaced_groups": 0}
    first = train(range(50), noise, save_steps=1, **options)
    folder = server.client.get_run(first.job_id).status().checkpoints[checkpoint]
    heir = arbor.train(folder, range(50), noise, steps=1, client=server.client)
    unbroken = tasks_trained(server, train(range(50), noise, **options | {"steps": 3, "name": None}).job_id)
    expected = unbroken[6:] if checkpoint == "final" else unbroken[3:6]
    assert sorted(tasks_trained(server, heir.job_id)) == sorted(expected)
    assert server.client.get_run(heir.job_id).status().metrics["items"] == 9


SCRIPT = """
import sys, time, arbor
run = arbor.Client(sys.argv[1]).start_run(sys.argv[2], lora=True, name=sys.argv[3])
print(run.job_id, flush=True)
exec(sys.stdin.readline())
"""


@pytest.fixture
def script(server, llama, request, monkeypatch):
    """A script that holds a run, and then does what it is told."""
    monkeypatch.setattr("arbor.runs.holder.SILENCE_SECONDS", 5)
    command = [sys.executable, "-c", SCRIPT, server.url, llama, request.node.name]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        run = server.client.get_run(process.stdout.readline().strip())
        yield process, run
        process.kill()
    run.cancel()


def test_a_run_is_interrupted_once_its_script_is_killed_until_another_takes_it_up(
    server, script, llama, request
):
    process, run = script
    time.sleep(6)
    assert run.status().state == "running"
    process.kill()
    state = eventually(lambda: (state := run.status()).state == "interrupted" and state, seconds=20)
    assert (state.ended_at, "killed" in state.error) == (None, True)
    again = server.client.start_run(llama, lora=True, name=request.node.name)
    assert (again.job_id, again.status().state, again.status().error) == (run.job_id, "running", None)


@pytest.mark.parametrize(
    ("last_line", "state"), [("1 / 0", "interrupted"), ("pass", "running"), ("del run", "running")]
)
def test_a_script_that_leaves_its_run_open_says_how_it_ended(script, last_line, state):
    process, run = script
    process.communicate(last_line, timeout=30)
    time.sleep(6 if state == "running" else 0)
    assert run.status().state == state
    assert ("ZeroDivisionError" in (run.status().error or "")) == (state == "interrupted")
