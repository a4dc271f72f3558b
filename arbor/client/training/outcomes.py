"""What comes of an attempt at a task."""

import math
from collections import defaultdict
from collections.abc import Coroutine, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal, Protocol

from arbor.client.calls import Rollout

LeftOut = Literal["raised", "timed_out", "unscored", "made_no_call"]
Weights = Mapping[str, float]


@dataclass(frozen=True)
class Scored:
    rollout: Rollout
    reward: float
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Failed:
    why: LeftOut
    error: Exception


Outcome = Scored | Failed
# It gives one rollout's outcome, or those of several that are sampled and scored together.
Attempt = Coroutine[Any, Any, list[Outcome]]


class Rollouts(Protocol):
    """One way to roll tasks out. An exception that an attempt lets through ends the training."""

    def attempts(self, task: Any, count: int, is_validation: bool) -> list[Attempt]:
        """For `count` rollouts in all."""


def outcome_of(rollout: Rollout, score: Any, weights: Weights) -> Outcome:
    """A score is a number, a dict of named numbers that are added up, or None."""
    named = score if isinstance(score, Mapping) else {"": score}
    parts = {str(name): _number(value) for name, value in named.items() if value is not None}
    if not parts:
        return Failed("unscored", ValueError(f"the score is {score!r}; is a `return` missing?"))
    if unknown := sorted(weights.keys() - named.keys()):
        raise ValueError(f"reward_weights names {unknown[0]!r}, which the score {score!r} does not have")
    reward = sum(weights.get(name, 1) * value for name, value in parts.items())
    return Scored(rollout, reward, {f"reward/{name}": value for name, value in parts.items() if name})


def _number(value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"a score is a number, a dict of numbers or None, not {value!r:.100}")
    if not math.isfinite(value):
        raise ValueError(f"a score must be finite, not {value}; None stands for one that is missing")
    return float(value)


def scored(outcomes: Iterable[Outcome]) -> list[Scored]:
    return [outcome for outcome in outcomes if isinstance(outcome, Scored)]


def mean_metrics(outcomes: list[Scored]) -> dict[str, float]:
    values = defaultdict(list)
    for outcome in outcomes:
        for name, value in outcome.metrics.items():
            values[name].append(value)
    return {name: fmean(each) for name, each in values.items()}
