"""What comes of an attempt at a task."""

from collections import defaultdict
from collections.abc import Coroutine, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal, Protocol

from arbor.client.bodies import Rollout
from arbor.errors import InvalidInput, JudgeFailed
from arbor.protocol.episodes import EpisodeName
from arbor.protocol.feedback import Feedback

# An agent that has not called the model for longer than this is waiting for something else.
_LONGEST_PAUSE_SECONDS = 120

Cause = Literal[
    "raised", "timed_out", "overflowed", "unparsed", "unscored", "made_no_call", "judge_failed", "refused"
]


@dataclass(frozen=True)
class Scored:
    rollout: Rollout
    feedback: Feedback
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Failed:
    why: Cause
    error: Exception
    # Its calls, if the model caused the failure and is to be trained on that. Otherwise it is left out.
    rollout: Rollout | None = None
    # In training, in place of the run's score for a failure.
    score: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)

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

    def attempts(self, task: Any, episodes: list[EpisodeName]) -> list[Attempt]:
        """For as many rollouts in all as there are names for their episodes."""


def timed_out(timeout: float | None, sample_ids: list[str], idle_seconds: float) -> Failed:
    """The model is to blame if it was still being called. Otherwise a tool or the agent has hung."""
    error = TimeoutError(f"a rollout took longer than rollout_timeout, {timeout} s")
    was_calling = idle_seconds <= min((timeout or 0) / 2, _LONGEST_PAUSE_SECONDS)
    return Failed("timed_out", error, sample_ids if sample_ids and was_calling else None)


def scored(outcomes: Iterable[Outcome]) -> list[Scored]:
    return [outcome for outcome in outcomes if isinstance(outcome, Scored)]


def mean_metrics(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    values = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            values[name].append(value)
    return {name: fmean(each) for name, each in values.items()}
