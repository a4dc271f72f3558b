"""What comes of an attempt at a task."""

from collections import defaultdict
from collections.abc import Coroutine, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal, Protocol

from arbor.client.calls import Rollout
from arbor.client.types import Feedback
from arbor.errors import InvalidInput, JudgeFailed

LeftOut = Literal["raised", "timed_out", "unscored", "made_no_call", "judge_failed", "refused"]


@dataclass(frozen=True)
class Scored:
    rollout: Rollout
    feedback: Feedback
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Failed:
    why: LeftOut
    error: Exception

    @staticmethod
    def in_scoring(error: Exception) -> "Failed":
        if isinstance(error, JudgeFailed):
            return Failed("judge_failed", error)
        return Failed("timed_out" if isinstance(error, TimeoutError) else "raised", error)


NO_CALL = Failed(
    "made_no_call",
    InvalidInput("the rollout made no call to the model; point its client at episode.base_url"),
)

Outcome = Scored | Failed
# It gives one rollout's outcome, or those of several that are sampled and scored together.
Attempt = Coroutine[Any, Any, list[Outcome]]


class Rollouts(Protocol):
    """One way to roll tasks out. An exception that an attempt lets through ends the training."""

    def attempts(self, task: Any, count: int, is_validation: bool) -> list[Attempt]:
        """For `count` rollouts in all."""


def scored(outcomes: Iterable[Outcome]) -> list[Scored]:
    return [outcome for outcome in outcomes if isinstance(outcome, Scored)]


def mean_metrics(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    values = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values[name].append(value)
    return {name: fmean(each) for name, each in values.items()}
