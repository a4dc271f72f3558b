"""Rolling out rows that have a prompt, with one call for a whole group."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from arbor.client.async_client import AsyncRun
from arbor.client.training.outcomes import Attempt, Failed, Outcome, Scored
from arbor.client.training.reward_functions import RewardFunctions
from arbor.client.types import Feedback, Sample
from arbor.errors import InvalidInput


def require_prompts(rows: Sequence[Any]) -> None:
    # A dataset's rows all have the same columns.
    for number, row in enumerate(rows if isinstance(rows, list) else [rows[0]], start=1):
        if not isinstance(row, Mapping) or not isinstance(row.get("prompt"), str | list):
            found = f"has {', '.join(map(repr, row))}" if isinstance(row, Mapping) else f"is {row!r:.100}"
            raise InvalidInput(
                f'without a rollout, each row needs a "prompt": text, or a list of messages. '
                f"Row {number} {found}"
            )


@dataclass(frozen=True)
class PromptRollouts:
    run: AsyncRun
    rewards: RewardFunctions
    sampling: dict[str, Any]

    def attempts(self, task: Any, count: int, is_validation: bool) -> list[Attempt]:
        return [self._attempt(task, count)]

    async def _attempt(self, row: Mapping[str, Any], count: int) -> list[Outcome]:
        params: dict[str, Any] = self.sampling | {"n": count, "return_token_ids": True, "logprobs": False}
        try:
            samples = await self.run.sample(row["prompt"], **params)
            group = [Scored(sample, Feedback()) for sample in samples]
            return await self.rewards.score(group, _columns(row, samples), samples[0].policy_version)
        except Exception as error:
            return [Failed.in_scoring(error)] * count


def _columns(row: Mapping[str, Any], samples: list[Sample]) -> dict[str, list[Any]]:
    columns = {key: [deepcopy(value) for _ in samples] for key, value in row.items()}
    texts = list(map(_whole_text, samples))
    as_messages = [[{"role": "assistant", "content": text}] for text in texts]
    columns.pop("completion", None)
    prompts = columns.pop("prompt")
    return columns | {
        "prompts": prompts,
        "completions": texts if isinstance(row["prompt"], str) else as_messages,
        "completion_ids": [sample.token_ids for sample in samples],
    }


def _whole_text(sample: Sample) -> str:
    """TRL's functions find a reply's reasoning by its tags."""
    return f"<think>{sample.reasoning}</think>\n\n{sample.text}" if sample.reasoning else sample.text
