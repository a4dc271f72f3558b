"""Scoring one set of weights on tasks. Both `arbor.evaluate` and a run's validation do it here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from arbor.client.bodies import RolloutName
from arbor.client.rollouts.outcomes import Failed, Outcome, Scored, mean_metrics, scored
from arbor.client.rollouts.runner import RolloutRunner
from arbor.client.rollouts.scores import total
from arbor.protocol.episodes import EpisodeName, validation_of
from arbor.protocol.evaluations import TaskScores
from arbor.protocol.gathering import gather_or_cancel
from arbor.protocol.solving import REWARD_METRIC

# The failures that a model can cause by itself. If every rollout fails otherwise, the setup is broken.
_OF_THE_MODEL = ("timed_out", "overflowed", "unparsed")


@dataclass(frozen=True)
class Measurement:
    tasks: TaskScores
    # The mean of each named reward, and of whatever else the rollouts have logged.
    metrics: dict[str, float]
    # One rollout of each task, or None where none was made.
    rollouts: list[RolloutName | None]


async def measure(
    runner: RolloutRunner,
    tasks: Sequence[Any],
    version: int,
    samples: int = 1,
    on_task_done: Callable[[], object] = lambda: None,
) -> Measurement:
    """Roll each task out `samples` times, on one policy version of the runner's run or session."""

    async def roll_out(number: int, task: Any) -> list[Outcome]:
        outcomes = await runner.measure(
            task, EpisodeName.for_measuring(validation_of(version), number, samples)
        )
        on_task_done()
        return outcomes

    groups = await gather_or_cancel(roll_out(number, task) for number, task in enumerate(tasks))
    outcomes = [each for group in groups for each in group]
    broken = [each for each in outcomes if isinstance(each, Failed) and each.why not in _OF_THE_MODEL]
    if broken and not scored(outcomes):
        raise broken[0].error
    # A failed rollout earns 0 of each named reward, or the lowest that any earned, so failing never pays.
    of_a_failure: dict[str, float] = {}
    for outcome in scored(outcomes):
        for name, value in outcome.metrics.items():
            if name.startswith(REWARD_METRIC):
                of_a_failure[name] = min(value, of_a_failure.get(name, 0))
    metrics = [
        mean_metrics(
            each.metrics if isinstance(each, Scored) else of_a_failure | each.metrics for each in group
        )
        for group in groups
    ]
    by_task = TaskScores(
        scores=[
            [total(each.feedback) if isinstance(each, Scored) else None for each in group] for group in groups
        ],
        rewards={
            name.removeprefix(REWARD_METRIC): [each.get(name) for each in metrics] for name in of_a_failure
        },
    )
    return Measurement(by_task, mean_metrics(metrics), [group[0].rollout for group in groups])


def earned(tasks: TaskScores) -> list[float]:
    """The scores of all rollouts that did not fail."""
    return [score for scores in tasks.scores for score in scores if score is not None]


def failures_in(tasks: TaskScores) -> int:
    return sum(scores.count(None) for scores in tasks.scores)


def task_means(tasks: TaskScores, failure_score: float) -> list[float]:
    """Each task's mean score. Every rollout counts, so that failing on hard tasks cannot raise a score."""
    return [fmean(failure_score if score is None else score for score in scores) for scores in tasks.scores]


def reward_means(tasks: TaskScores) -> Mapping[str, float]:
    return {name: fmean(each for each in means if each is not None) for name, means in tasks.rewards.items()}
