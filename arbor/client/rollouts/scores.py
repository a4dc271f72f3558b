"""Converting what users' rollout and reward functions return into the `Feedback` that the server is sent."""

import json
import math
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from arbor.client.bodies import item_fields
from arbor.client.rollouts.outcomes import Failed, Outcome, Scored, scored
from arbor.errors import InvalidInput
from arbor.protocol import solving
from arbor.protocol.feedback import Feedback, weighted_sum

RewardWeights = Mapping[str, float]
HintSource = str | Callable[[Any], str | None]

# Named scores are shown in a rollout's metadata, which the server refuses if it is large.
_MAX_SHOWN_BYTES = 4096
_ADVANTAGE_AS_A_NAME = (
    "a score named 'advantage' would be added to the reward. For an advantage, return "
    "Feedback(advantage=...) or, from a command, a list with one for each call"
)


def feedback_of(score: Any) -> Feedback:
    """Turn what a user's function returned into `Feedback`. Raises if it is not a valid score."""
    feedback = score if isinstance(score, Feedback) else Feedback(score)
    for name, reward in _by_name(feedback).items():
        if reward is not None:
            require_number(reward, f"the score {name!r}" if name else "a score")
    if isinstance(score, Mapping) and "advantage" in score:
        raise ValueError(_ADVANTAGE_AS_A_NAME)
    fields = item_fields(feedback)
    json.dumps(fields, allow_nan=False)  # Fail this rollout now, or encoding would fail its whole group.
    return Feedback(**fields)


def require_number(value: Any, what: str = "a score") -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"{what} is a number, a dict of numbers or None, not {value!r:.100}")
    if not math.isfinite(value):
        raise ValueError(f"{what} must be finite, not {value}; None stands for one that is missing")
    return float(value)


def merged(parts: Mapping[str, Feedback]) -> Feedback:
    """The feedback of several functions on one rollout. A plain reward takes its function's name."""
    rewards, metadata = dict[str, float | None](), dict[str, Any]()
    for name, part in parts.items():
        named = {key or name: value for key, value in _by_name(part).items()}
        if twice := named.keys() & rewards.keys():
            raise ValueError(f"{name} gives a score named {min(twice)!r}, and so does another function")
        rewards |= named
        metadata |= part.metadata or {}

    def only(key: str) -> Any:
        if len(given := [name for name, part in parts.items() if getattr(part, key) is not None]) > 1:
            raise ValueError(f"both {given[0]} and {given[1]} give {key}, and only one may")
        return getattr(parts[given[0]], key) if given else None

    hint = "\n\n".join(part.hint for part in parts.values() if part.hint)
    return Feedback(
        rewards or None,
        call_rewards=only("call_rewards"),
        advantage=only("advantage"),
        hint=hint or None,
        metadata=metadata or None,
    )


def total(feedback: Feedback) -> float | None:
    """A rollout's weighted reward plus its calls' rewards, or None if it has neither."""
    assert not isinstance(feedback.reward, Mapping)
    if (of_calls := feedback.call_rewards) is None:
        return feedback.reward
    return (feedback.reward or 0) + sum(of_calls.values() if isinstance(of_calls, Mapping) else of_calls)


def rewards_of(outcomes: Iterable[Outcome]) -> list[float]:
    return [reward for each in scored(outcomes) if (reward := total(each.feedback)) is not None]


def failure_score_among(scores: Iterable[float], given: float | None) -> float:
    """The score for a failed rollout: the `given` one, or else 0 or the lowest, so failing never pays."""
    return min([0, *scores]) if given is None else given


def _by_name(feedback: Feedback) -> Mapping[str, float | None]:
    """The feedback's rewards by name. A single number gets the empty name."""
    return feedback.reward if isinstance(feedback.reward, Mapping) else {"": feedback.reward}


@dataclass
class GroupScorer:
    """Turns a group's outcomes into feedback to post: weighs named scores, adds hints, scores failures.

    Named scores are added up here and not by the server, so that a run can go on with other weights.
    """

    weights: RewardWeights = field(default_factory=dict)
    validation_weights: RewardWeights = field(default_factory=dict)
    has_teacher: bool = False
    hint_for: Callable[[Any], Awaitable[str | None]] | None = None
    # Applies reward functions or a judge to all of a task's rollouts together.
    rescore: Callable[[Any, list[Scored]], Awaitable[list[Outcome]]] | None = None
    # The user's `failure_score`. With None, a failure gets the lowest score so far.
    fixed_failure_score: float | None = None
    # The user's `pass_score`. With None, it follows from `ranges`, which has the rewards seen in training.
    fixed_pass_score: float | None = None
    ranges: solving.Ranges = field(default_factory=dict)
    # The lowest score in training so far, or 0 if that is lower.
    lowest: float = 0
    # Whether any rollout has given per-call rewards. From then on, one that returns None scores 0.
    _rewards_calls: bool = field(default=False, init=False)

    async def finish(self, task: Any, outcomes: list[Outcome], is_validation: bool) -> list[Outcome]:
        if self.rescore and (good := scored(outcomes)):
            outcomes = [
                *(each for each in outcomes if isinstance(each, Failed)),
                *await self.rescore(task, good),
            ]
        self._rewards_calls |= any(each.feedback.call_rewards is not None for each in scored(outcomes))
        try:
            hint = await self.hint_for(task) if self.hint_for and not is_validation else None
            return [
                self._ready(each, hint, is_validation) if isinstance(each, Scored) else each
                for each in outcomes
            ]
        except Exception as error:
            return [Failed.in_scoring(error)] * len(outcomes)

    @property
    def teaches(self) -> bool:
        return bool(self.has_teacher or self.hint_for)

    @property
    def attainable_score(self) -> float:
        given = self.fixed_pass_score
        return solving.attainable_score(self.ranges, self.weights) if given is None else given

    def with_failures_scored(self, outcomes: list[Outcome]) -> list[Outcome]:
        """Give the failure score to the rollouts whose failure the model caused, so that they are trained."""
        self.lowest = min([self.lowest, *(rewards := rewards_of(outcomes))])
        seen = [each for good in scored(outcomes) for each in solving.named_rewards(good.metrics).items()]
        self.ranges = solving.widened(self.ranges, [*seen, *((solving.TOTAL, reward) for reward in rewards)])
        score = failure_score_among([self.lowest], self.fixed_failure_score)
        return [
            Scored(
                each.rollout,
                Feedback(score if each.score is None else each.score, metadata={"failure": each.why}),
                each.metrics,
            )
            if isinstance(each, Failed) and each.rollout
            else each
            for each in outcomes
        ]

    def _ready(self, outcome: Scored, hint: str | None, is_validation: bool) -> Outcome:
        given, weights = outcome.feedback, self.validation_weights if is_validation else self.weights
        named = {name: value for name, value in _by_name(given).items() if value is not None}
        try:
            reward = weighted_sum(_by_name(given), weights) if named else None
        except InvalidInput as error:
            return Failed("raised", error)
        shown = {"scores": named} if len(named) > 1 and len(json.dumps(named)) <= _MAX_SHOWN_BYTES else {}
        feedback = replace(
            given,
            reward=reward,
            call_rewards={} if self._rewards_calls and given == Feedback() else given.call_rewards,
            hint=given.hint or hint,
            metadata={**shown, **(given.metadata or {})} or None,
        )
        teaches = self.has_teacher or feedback.hint or feedback.advantage is not None
        if total(feedback) is None and (is_validation or not teaches):
            return Failed("unscored", ValueError(f"the score is {given.reward!r}{self._why_none(named)}"))
        charted = {solving.REWARD_METRIC + name: value for name, value in named.items() if name}
        return Scored(outcome.rollout, feedback, outcome.metrics | charted)

    def _why_none(self, named: Mapping[str, float]) -> str:
        if named:
            return ", and none of its numbers has a weight"
        return ", and the task has no hint" if self.hint_for else "; is a `return` missing?"
