"""Rolling out rows that have a prompt, and scoring them with reward functions as TRL's GRPOTrainer does."""

import asyncio
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any

from arbor.client.async_client import AsyncRun
from arbor.client.threads import Foreground, gather
from arbor.client.training.outcomes import Attempt, Failed, Outcome, Scored, Weights, outcome_of
from arbor.client.types import Sample
from arbor.errors import InvalidInput

RewardFunction = Callable[..., Any]


def named_functions(reward: RewardFunction | Sequence[RewardFunction]) -> dict[str, RewardFunction]:
    named: dict[str, RewardFunction] = {}
    for function in reward if isinstance(reward, list | tuple) else [reward]:
        if not callable(function):
            raise InvalidInput(f"reward takes functions, not {function!r:.100}")
        inner = function.func if isinstance(function, partial) else function
        name = getattr(inner, "__name__", type(inner).__name__)
        named[f"{name}_{len(named) + 1}" if name in named else name] = function
    return named


def require_prompts(rows: Sequence[Any]) -> None:
    # A dataset's rows all have the same columns.
    for number, row in enumerate(rows if isinstance(rows, list) else [rows[0]], start=1):
        if not isinstance(row, Mapping) or not isinstance(row.get("prompt"), str | list):
            found = f"has {', '.join(map(repr, row))}" if isinstance(row, Mapping) else f"is {row!r:.100}"
            raise InvalidInput(
                f'with a reward function, each row needs a "prompt": text, or a list of messages. '
                f"Row {number} {found}"
            )


@dataclass(frozen=True)
class RewardedRollouts:
    functions: dict[str, RewardFunction]
    weights: Weights
    run: AsyncRun
    steps: int
    foreground: Foreground
    # For an async function alone. A plain one waits for its turn, and then cannot be stopped.
    timeout: float | None
    sampling: dict[str, Any]

    def attempts(self, task: Any, count: int, is_validation: bool) -> list[Attempt]:
        return [self._attempt(task, count)]

    async def _attempt(self, row: Mapping[str, Any], count: int) -> list[Outcome]:
        logged: dict[str, float] = {}
        params: dict[str, Any] = self.sampling | {"n": count, "return_token_ids": True, "logprobs": False}
        try:
            samples = await self.run.sample(row["prompt"], **params)
            arguments = self._arguments(row, samples, logged)
            columns = await gather(self._scores(name, arguments, count) for name in self.functions)
            scores = [dict(zip(self.functions, each, strict=True)) for each in zip(*columns, strict=True)]
            outcomes = [outcome_of(*pair, self.weights) for pair in zip(samples, scores, strict=True)]
        except Exception as error:
            return [Failed("timed_out" if isinstance(error, TimeoutError) else "raised", error)] * count
        return [
            replace(each, metrics=each.metrics | logged) if isinstance(each, Scored) else each
            for each in outcomes
        ]

    def _arguments(
        self, row: Mapping[str, Any], samples: list[Sample], logged: dict[str, float]
    ) -> dict[str, Any]:
        columns = {key: [deepcopy(value) for _ in samples] for key, value in row.items()}
        texts = list(map(_whole_text, samples))
        as_messages = [[{"role": "assistant", "content": text}] for text in texts]
        columns.pop("completion", None)
        prompts = columns.pop("prompt")
        return columns | {
            "prompts": prompts,
            "completions": texts if isinstance(row["prompt"], str) else as_messages,
            "completion_ids": [sample.token_ids for sample in samples],
            "trainer_state": SimpleNamespace(global_step=samples[0].policy_version, max_steps=self.steps),
            "log_metric": lambda name, value: logged.update({name: float(value)}),
            "log_extra": lambda column, values: None,
        }

    async def _scores(self, name: str, arguments: dict[str, Any], count: int) -> list[Any]:
        # As in TRL, it is called in the user's own thread, so it may use signals and needs no locks.
        scores = await self.foreground.call(partial(self.functions[name], **arguments))
        scores = await asyncio.wait_for(scores, self.timeout) if inspect.isawaitable(scores) else scores
        if not hasattr(scores, "__len__") or len(scores) != count:
            raise ValueError(
                f"{name} must return a reward for each of {count} completions, not {scores!r:.100}"
            )
        return [None if score is None or math.isnan(score) else score for score in scores]


def _whole_text(sample: Sample) -> str:
    """TRL's functions find a reply's reasoning by its tags."""
    return f"<think>{sample.reasoning}</think>\n\n{sample.text}" if sample.reasoning else sample.text
