"""Calling reward functions as TRL's GRPOTrainer does."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

from arbor.client.rollouts.bounded_calls import BoundedCaller
from arbor.client.rollouts.outcomes import Outcome, Scored
from arbor.client.rollouts.scores import feedback_of, merged
from arbor.errors import InvalidInput
from arbor.protocol.feedback import Feedback
from arbor.protocol.gathering import gather_or_cancel

RewardFunction = Callable[..., Any]


def named_functions(reward: RewardFunction | Sequence[RewardFunction]) -> dict[str, RewardFunction]:
    named: dict[str, RewardFunction] = {}
    if isinstance(reward, list | tuple) and not reward:
        raise InvalidInput("reward is an empty list")
    for function in reward if isinstance(reward, list | tuple) else [reward]:
        if not callable(function):
            raise InvalidInput(f"reward takes functions, not {function!r:.100}")
        inner = function.func if isinstance(function, partial) else function
        name = getattr(inner, "__name__", type(inner).__name__)
        named[f"{name}_{len(named) + 1}" if name in named else name] = function
    return named


@dataclass(frozen=True)
class RewardFunctions:
    functions: dict[str, RewardFunction]
    steps: int
    caller: BoundedCaller

    async def score(self, group: list[Scored], columns: dict[str, list[Any]], version: int) -> list[Outcome]:
        """Add each reward function's scores to the rollouts. Each column has one value for each rollout."""
        logged: dict[str, float] = {}
        arguments = columns | {
            "trainer_state": SimpleNamespace(global_step=version, max_steps=self.steps),
            "log_metric": lambda name, value: logged.update({name: float(value)}),
            "log_extra": lambda column, values: None,
        }
        scores = await gather_or_cancel(self._call(name, arguments, len(group)) for name in self.functions)
        outcomes: list[Outcome] = []
        for place, outcome in enumerate(group):
            own = {} if outcome.feedback == Feedback() else {"rollout": outcome.feedback}
            parts = own | {name: each[place] for name, each in zip(self.functions, scores, strict=True)}
            outcomes.append(Scored(outcome.rollout, merged(parts), logged))
        return outcomes

    async def _call(self, name: str, arguments: dict[str, Any], count: int) -> list[Feedback]:
        scores = await self.caller.call(name, partial(self.functions[name], **arguments))
        if not hasattr(scores, "__len__") or len(scores) != count:
            raise ValueError(
                f"{name} must return a reward for each of {count} completions, not {scores!r:.100}"
            )
        return [
            feedback_of(None if hasattr(score, "__float__") and math.isnan(score) else score)
            for score in scores
        ]
