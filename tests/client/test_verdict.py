"""What `arbor.train` tells its user: warnings on the way, and a verdict at the end."""

import pytest

import arbor
from arbor.errors import NothingToLearn
from tests import tiny
from tests.servers import ok

SMALL = {"group_size": 8, "groups_per_step": 2, "learning_rate": 2e-3, "max_staleness": 0}
ROWS = [{"prompt": f"question {number}"} for number in range(16)]
HELD_OUT = [{"prompt": f"held out {number}"} for number in range(30)]


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.make_scripted_model(tmp_path_factory.mktemp("model"), [["SELECT 1", "no", "maybe", "never"]])


@pytest.fixture
def train(server, model):
    def train(*arguments, **options):
        result = arbor.train(model, *arguments, client=server.client, **SMALL | options)
        return result, server.client.get_run(result.job_id).status()

    return train


def runs(completions, **_):
    return [0.3 * (each == "SELECT 1") for each in completions]


def right_rows(completions, **_):
    return [0] * len(completions)


def tasks_of(server, job_id, solved):
    return [each["task"] for each in ok(server.http.get(f"runs/{job_id}/tasks?solved={solved}"))["data"]]


def test_a_model_that_learns_is_called_better(server, train, capsys):
    result, state = train(
        ROWS, reward=runs, reward_weights=[1 / 0.3], pass_score=0.9, validation=HELD_OUT, steps=8
    )
    assert result.verdict == state.verdict["verdict"] == "better"
    assert result.summary == state.verdict["text"]
    assert result.summary in capsys.readouterr().err
    assert result.summary.startswith("The model is better: on 30 validation task(s)")
    assert "partial credit" not in result.summary
    assert not state.changes
    assert not tasks_of(server, result.job_id, "never")


@pytest.mark.parametrize(("validation", "weight"), [(HELD_OUT, 1), (None, 0)], ids=["validated", "watched"])
def test_a_hacked_reward_is_named_beside_the_one_that_did_not_move(server, train, validation, weight):
    scoring = {"reward": [runs, right_rows], "reward_weights": [1, weight]}
    result, state = train(ROWS, **scoring, validation=validation, steps=14)
    assert "The score rose, but right_rows did not move" in result.summary
    assert not result.summary.startswith("The model is better")
    assert (result.verdict is None) == (validation is None)
    warnings = "\n".join(state.warnings)
    assert "the model collects runs, and makes no progress on right_rows" in warnings
    assert "the model gives the same reply to different tasks" in warnings
    assert sorted(tasks_of(server, result.job_id, "never")) == sorted(
        f"{number + 1}. question {number}" for number in range(16)
    )


def test_a_lucky_version_is_judged_as_the_best_of_many(train):
    def lucky(task, episode):
        sample = episode.sample("hi")
        return sample.policy_version == 6 and task < 6 if episode.is_validation else sample.text == "no"

    once, often = (
        train([-1], lucky, validation=range(24), validate_every=every, steps=6, groups_per_step=1)[0]
        for every in (6, 1)
    )
    assert (once.verdict, often.verdict) == ("better", "unclear")
    assert "widened for being the best of 6" in often.summary


def test_a_change_of_sampling_is_not_taken_for_learning(server, llama, capsys):
    def length(completion_ids, **_):
        return list(map(len, completion_ids))

    options = SMALL | {"reward": length, "validation": HELD_OUT, "learning_rate": 1e-12, "name": "longer"}
    for steps, tokens in [(1, 1), (2, 8)]:
        result = arbor.train(
            llama, ROWS, steps=steps, max_completion_length=tokens, client=server.client, **options
        )
    assert (result.verdict, list(result.scores)) == ("unclear", [1, 2])
    assert result.summary.startswith("Nothing was learnt")
    assert "After step 1: changed max_completion_length from 1 to 8" in capsys.readouterr().err


def test_a_refused_call_leaves_a_finished_run_as_it_was(server, train):
    result, state = train(ROWS, reward=runs, steps=1, name="finished")
    with pytest.raises(arbor.ArborError, match="reaches zero after step 3"):
        train(ROWS, reward=runs, steps=10, name="finished", lr_scheduler_type="linear", max_steps=3)
    assert server.client.get_run(result.job_id).status() == state


def test_it_says_plainly_when_the_starting_weights_stay_the_best(train):
    def rollout(task, episode):
        sample = episode.sample("hi")
        return 1 - sample.policy_version / 10 if episode.is_validation else sample.text == "no"

    result, state = train([0], rollout, validation=[1, 2], steps=2)
    assert result.summary.startswith("Nothing was learnt: no trained version beat the starting weights")
    assert (result.verdict, state.best_evaluation["policy_version"]) == ("unclear", 0)
    assert "The last step, 2, scored 0.800" in result.summary


@pytest.mark.parametrize(("score", "cause"), [(0, "too hard"), (1, "too easy")])
def test_a_run_that_trains_nothing_stops_early_with_the_cause(server, train, score, cause):
    def constant(completions, **_):
        return [score] * len(completions)

    with pytest.raises(NothingToLearn, match=f'the tasks are {cause}: .*"\\d+. question'):
        train(ROWS, reward=constant, steps=100, name=cause)
    assert server.client.list_runs()[0].step < 10
    result, _ = train(ROWS, reward=constant, steps=2)
    assert f"had a signal: the tasks are {cause}" in result.summary


def test_lost_rollouts_and_validation_on_training_tasks_are_noticed(train):
    def rollout(task, episode):
        reply = episode.sample("hi").text
        if task == "broken" and not episode.is_validation:
            raise RuntimeError("the tool is down")
        return reply == "no"

    _, state = train(["fine", "broken"], rollout, validation=["new", "fine"], steps=3)
    lost, overlap = (next(each for each in state.warnings if key in each) for key in ("lost", "validation"))
    assert "raised" in lost
    assert ("broken" in lost, "fine" in lost) == (True, False)
    assert overlap.startswith("1 of 2 validation tasks are also training tasks")
    assert ("fine" in overlap, "new" in overlap) == (True, False)
