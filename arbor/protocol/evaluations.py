"""What clients measure of a run's policy versions, and which version is the best."""

from collections.abc import Collection

from msgspec import Struct

# The metrics by which evaluations are ranked, in the order of preference. For each, higher is better.
_SCORES = ("score", "accuracy", "reward")


class Evaluation(Struct, frozen=True):
    """What a client measured of one policy version."""

    policy_version: int
    created_at: float
    metrics: dict[str, float]
    # The number of tasks for which the model's answer is stored with this evaluation.
    answers: int = 0
    # The client's name for its way of measuring. Scores of different series are never compared.
    series: str | None = None

    def is_joined_by(self, series: str | None) -> bool:
        """Whether metrics from the evaluation method `series` merge into this record, or else replace it."""
        return series in (None, self.series)


class TaskScores(Struct, frozen=True):
    """What one model scored on each task of an evaluation. It is stored by field name."""

    # For each task, the score of each of its rollouts. None stands for one that failed.
    scores: list[list[float | None]]
    # For each named reward, its mean on each task. None stands for a task to which it does not apply.
    rewards: dict[str, list[float | None]]


class BestEvaluation(Struct, frozen=True):
    policy_version: int
    metric: str
    value: float


def best_version(scores: dict[int, float]) -> int:
    """The policy version with the highest score. Among equal scores, the latest version is the best."""
    return max(scores, key=lambda version: (scores[version], version))


def best_of(evaluations: list[Evaluation], kept: Collection[tuple[int, str]] = ()) -> BestEvaluation | None:
    """The best-scoring evaluation among those made by the same method (`series`) as the latest one.

    `kept` has the versions that a client saved as the best of a series. If there are any, only they count.
    """
    scored = [each for each in evaluations if each.metrics.keys() & set(_SCORES)]
    series = max(scored, key=lambda each: each.created_at).series if scored else None
    comparable = [each for each in scored if each.series == series]
    comparable = [each for each in comparable if (each.policy_version, series) in kept] or comparable
    for metric in _SCORES:
        scores = {each.policy_version: each.metrics[metric] for each in comparable if metric in each.metrics}
        if scores:
            version = best_version(scores)
            return BestEvaluation(version, metric, scores[version])
    return None
