"""Rolling out rows that have a prompt, with one call for a whole group."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from arbor.client.bodies import sampling_of_row
from arbor.client.rollouts.outcomes import Attempt, Failed, Outcome, Scored
from arbor.client.rollouts.reward_functions import RewardFunctions
from arbor.client.run import AsyncRun
from arbor.errors import InvalidInput
from arbor.protocol.episodes import EpisodeName
from arbor.protocol.feedback import Feedback

_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:.*\}\s*\]\s*""", re.DOTALL)


def with_prompts(rows: Sequence[Any]) -> list[dict[str, Any]]:
    """The rows with checked prompts. As in a table, a column that a row lacks is None."""
    for number, row in enumerate(rows, start=1):
        if not isinstance(row, Mapping) or not isinstance(row.get("prompt"), str | list):
            found = f"has {', '.join(map(repr, row))}" if isinstance(row, Mapping) else f"is {row!r:.100}"
            raise InvalidInput(
                f'without a rollout, each row needs a "prompt": text, or a list of messages. '
                f"Row {number} {found}"
            )
    empty = dict.fromkeys(column for row in rows for column in row)
    return [
        {**empty, **row, "prompt": _prompt(number, row["prompt"])} for number, row in enumerate(rows, start=1)
    ]


def _prompt(number: int, prompt: str | list[Any]) -> str | list[Any]:
    """A row's prompt. Messages that a CSV file holds as text, in JSON or Python syntax, are parsed."""
    if not (isinstance(prompt, str) and _MESSAGES_AS_TEXT.fullmatch(prompt)):
        return prompt
    for read in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError):
            return list(read(prompt.strip()))
    raise InvalidInput(
        f"the prompt of row {number} looks like a list of messages that was saved as text, but cannot be "
        "read as one; save the rows as JSON Lines"
    )


@dataclass(frozen=True)
class PromptRollouts:
    run: AsyncRun
    rewards: RewardFunctions
    sampling: dict[str, Any]

    def attempts(self, task: Any, episodes: list[EpisodeName]) -> list[Attempt]:
        # A measurement samples in an episode, whose name fixes the weights and the seed. Training needs none.
        return [self._attempt(task, len(episodes), episodes[0].for_all_samples if episodes[0].draw else None)]

    async def _attempt(self, row: Mapping[str, Any], count: int, episode: str | None) -> list[Outcome]:
        try:
            params = self.sampling | {"n": count}
            reply = await self.run._send(sampling_of_row(self.run.model, row["prompt"], episode, params))
            choices = reply["choices"]
            group = [Scored([f"{reply['id']}:{choice['index']}"], Feedback()) for choice in choices]
            return await self.rewards.score(group, _columns(row, choices), reply["policy_version"])
        except Exception as error:
            return [Failed.in_scoring(error)] * count


def _columns(row: Mapping[str, Any], choices: list[dict[str, Any]]) -> dict[str, list[Any]]:
    columns = {key: [deepcopy(value) for _ in choices] for key, value in row.items()}
    columns.pop("completion", None)
    prompts = columns.pop("prompt")
    return columns | {
        "prompts": prompts,
        "completions": [choice["completion"] for choice in choices],
        "completion_ids": [choice["token_ids"] for choice in choices],
    }
