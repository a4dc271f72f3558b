"""The evaluator's intervals and verdicts, on simulated scores whose truth is known."""

import numpy as np
import pytest

from arbor.client.evaluation.intervals import _students_t, difference_interval, score_interval, verdict_of
from arbor.client.evaluation.report import Reporter
from arbor.protocol.evaluations import TaskScores, best_version

DRAWS = 3000
SIZES = [(20, 1), (20, 8), (50, 2), (100, 4), (500, 1)]
SIZES += [pytest.param(*size, marks=pytest.mark.long) for size in [(20, 3), (30, 1), (200, 2), (500, 8)]]


def pass_or_fail(random, chances, samples):
    return random.binomial(samples, chances) / samples


def graded(random, chances, samples):
    """Partial credit: 0.3 for one thing and 0.7 for another, harder one."""
    return 0.3 * pass_or_fail(random, chances**0.5, samples) + 0.7 * pass_or_fail(random, chances, samples)


def chances_of(random, shape, skill=(0,)):
    """Each model's chance to solve tasks of mixed difficulty."""
    difficulty = random.normal(0, 1.5, shape)
    return [1 / (1 + np.exp(difficulty - each)) for each in skill]


@pytest.mark.parametrize("scored", [pass_or_fail, graded])
@pytest.mark.parametrize(("tasks", "samples"), SIZES)
def test_intervals_cover_the_truth_95_times_in_100(tasks, samples, scored):
    random, skills = np.random.default_rng(0), (-0.4, 0.4)
    truth = [scored(random, each, 8).mean() for each in chances_of(random, 400_000, skills)]
    first, second = (scored(random, each, samples) for each in chances_of(random, (DRAWS, tasks), skills))
    for interval_of, draws, true in [
        (score_interval, first, truth[0]),
        (difference_interval, second - first, truth[1] - truth[0]),
    ]:
        lows, highs = np.array([interval_of(each) for each in draws.tolist()]).T
        assert 0.93 <= np.mean((lows <= true) & (true <= highs)) <= 0.97, interval_of.__name__


@pytest.mark.parametrize("versions", [1, 10])
@pytest.mark.parametrize(("tasks", "samples"), SIZES)
def test_an_equal_model_is_seldom_called_better_even_as_the_best_of_ten(tasks, samples, versions):
    random = np.random.default_rng(1)
    (chances,) = chances_of(random, (DRAWS, tasks))
    scores = np.stack([pass_or_fail(random, chances, samples) for _ in range(versions + 1)], axis=1)
    verdicts = []
    for start, *trained in scores:
        best = trained[best_version(dict(enumerate(np.mean(trained, axis=1))))]
        verdicts.append(verdict_of(difference_interval((best - start).tolist(), chosen_from=versions)))
    assert verdicts.count("better") <= 0.05 * DRAWS


def test_a_few_tasks_that_agree_are_no_certainty():
    assert [verdict_of(difference_interval([1] * count)) for count in (1, 2, 6)] == ["unclear"] * 2 + [
        "better"
    ]
    assert verdict_of(difference_interval([0] * 50)) == "unclear"
    assert score_interval([0] * 30) == pytest.approx([0, 0.1135], abs=1e-4)


@pytest.mark.parametrize(("freedom", "tabled"), [(1, 12.706), (2, 4.303), (5, 2.571), (19, 2.093)])
def test_students_t_agrees_with_the_tables(freedom, tabled):
    assert _students_t(0.025, freedom) == pytest.approx(tabled, abs=2e-3)


@pytest.mark.parametrize(
    ("right", "wrong", "solved"), [(1, 0, 1), (100, 0, 1), (0, -1, 1), (1, -1, 1), (0.3, 0, 0)]
)
def test_a_report_follows_the_scale_of_the_scores(right, wrong, solved):
    measured = [("model", TaskScores([[score]] * 20, {})) for score in (wrong, right)]
    report = Reporter(labels=["task"] * 20, weights={}).report(measured)
    assert [each.pass_at[1] for each in report.models] == [0, solved]
    assert report.models[0].interval[1] > wrong + 0.1 * (right - wrong)
    assert report.differences[0].interval[1] <= max(1, right) - min(0, wrong)


def test_pass_at_k_is_the_chance_that_k_samples_hold_a_solution():
    scores = TaskScores([[1, 0, 0, 0], [1, 1, 1, 1], [0, 0.5, 0, None]], {})
    (model,) = Reporter(labels=list("abc"), weights={}).report([("model", scores)]).models
    assert model.pass_at == pytest.approx({k: (k / 4 + 1) / 3 for k in range(1, 5)})
    assert (model.tasks, model.failed) == ({"always": 1, "never": 1, "mixed": 1}, 1)
