"""From what users' functions return to the feedback that is posted."""

import json
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from arbor.client.calls import item_fields
from arbor.client.training.outcomes import Failed, Outcome, Scored
from arbor.client.types import Feedback

Weights = Mapping[str, float]
Hint = str | Callable[[Any], str | None]


def feedback_of(score: Any) -> Feedback:
    """A score is a number, a dict of named numbers, a `Feedback` or None. Raises for any other."""
    feedback = score if isinstance(score, Feedback) else Feedback(score)
    rewards = feedback.reward.values() if isinstance(feedback.reward, Mapping) else [feedback.reward]
    for reward in (each for each in rewards if each is not None):
        require_number(reward)
    fields = item_fields(feedback)
    json.dumps(fields, allow_nan=False)  # So that only this rollout fails for what cannot be sent.
    return Feedback(**fields)


def require_number(value: Any) -> float:
    if not hasattr(value, "__float__"):
        raise TypeError(f"a score is a number, a dict of numbers or None, not {value!r:.100}")
    if not math.isfinite(value):
        raise ValueError(f"a score must be finite, not {value}; None stands for one that is missing")
    return float(value)


def merged(parts: Mapping[str, Feedback]) -> Feedback:
    """The feedback of several functions on one rollout. A plain reward takes its function's name."""
    rewards, metadata = dict[str, float | None](), dict[str, Any]()
    for name, part in parts.items():
        rewards |= part.reward if isinstance(part.reward, Mapping) else {name: part.reward}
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


def named_rewards(feedback: Feedback) -> dict[str, float]:
    named = feedback.reward if isinstance(feedback.reward, Mapping) else {}
    return {name: value for name, value in named.items() if value is not None}


@dataclass(frozen=True)
class Scoring:
    """What is left to do once all of a group's attempts are over."""

    # The run's `reward_weights`.
    weights: Weights = field(default_factory=dict)
    has_teacher: bool = False
    hint: Hint | None = None
    # Adds to the feedback on a task's rollouts, which it sees together.
    rescore: Callable[[Any, list[Scored]], Awaitable[list[Outcome]]] | None = None

    async def finish(self, task: Any, outcomes: list[Outcome], is_validation: bool) -> list[Outcome]:
        if self.rescore and (good := [each for each in outcomes if isinstance(each, Scored)]):
            outcomes = [
                *(each for each in outcomes if isinstance(each, Failed)),
                *await self.rescore(task, good),
            ]
        try:
            hint = None if is_validation else self.hint(task) if callable(self.hint) else self.hint
            return [
                self._checked(each, hint, is_validation) if isinstance(each, Scored) else each
                for each in outcomes
            ]
        except Exception as error:
            return [Failed("raised", error)] * len(outcomes)

    def total(self, feedback: Feedback) -> float | None:
        """As the server adds it up. None if there is no reward."""
        parts = [self.weights.get(name, 1) * value for name, value in named_rewards(feedback).items()]
        parts += [feedback.reward] if isinstance(feedback.reward, int | float) else []
        of_calls = feedback.call_rewards or []
        parts += of_calls.values() if isinstance(of_calls, Mapping) else of_calls
        return sum(parts) if parts else None

    def _checked(self, outcome: Scored, hint: str | None, is_validation: bool) -> Outcome:
        feedback = replace(outcome.feedback, hint=outcome.feedback.hint or hint)
        teaches = self.has_teacher or feedback.hint or feedback.advantage is not None
        if self.total(feedback) is None and (is_validation or not teaches):
            return Failed("unscored", ValueError(f"the score is {feedback.reward!r}; is a `return` missing?"))
        names = feedback.reward.keys() if isinstance(feedback.reward, Mapping) else set()
        if feedback.reward is not None and (unknown := self.weights.keys() - names):
            message = (
                f"reward_weights names {min(unknown)!r}, which the score {feedback.reward!r} does not have"
            )
            return Failed("raised", ValueError(message))
        return replace(outcome, feedback=feedback)
