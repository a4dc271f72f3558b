"""The result of rolling a task out: `Scored` with its feedback, or `Failed` with its cause."""

from collections import defaultdict
from collections.abc import Coroutine, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal, Protocol

from arbor.client.bodies import RolloutName
from arbor.errors import InvalidInput, JudgeFailed
from arbor.protocol.episodes import EpisodeName
from arbor.protocol.feedback import Feedback

# If an agent times out this long after its last model call, the timeout is not blamed on the model.
_LONGEST_PAUSE_SECONDS = 120

Cause = Literal[
    "raised", "timed_out", "overflowed", "unparsed", "unscored", "made_no_call", "judge_failed", "refused"
]


@dataclass(frozen=True)
class Scored:
    rollout: RolloutName
    feedback: Feedback
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Failed:
    why: Cause
    error: Exception
    # The samples to train on if the model caused the failure. With None, the rollout is not trained on.
    rollout: RolloutName | None = None
    # The reward for this failure in training, if it differs from the run's `failure_score`.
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
# A coroutine that gives the outcome of one rollout, or of several that are sampled together.
Attempt = Coroutine[Any, Any, list[Outcome]]


class Rollouts(Protocol):
    """A way to make rollouts, such as running an agent. Any exception that it lets through ends training."""

    def attempts(self, task: Any, episodes: list[EpisodeName]) -> list[Attempt]:
        """The attempts that roll a task out once for each of the episodes' names."""


def timed_out(timeout: float | None, sample_ids: list[str], idle_seconds: float) -> Failed:
    """The outcome of a timeout. It counts against the model only if the agent was still calling it."""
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
