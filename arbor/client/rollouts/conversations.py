"""Reading an agent's episodes back from the server, for reward functions and judges to score together."""

from collections.abc import Mapping
from typing import Any

from arbor.client.rollouts.episodes import own_copy
from arbor.client.rollouts.outcomes import NO_CALL, Failed, Outcome, Scored
from arbor.client.rollouts.reward_functions import RewardFunctions
from arbor.client.run import AsyncRun
from arbor.protocol.gathering import gather_or_cancel

Message = dict[str, Any]


async def score_episodes(
    run: AsyncRun, rewards: RewardFunctions, task: Any, group: list[Scored]
) -> list[Outcome]:
    """Score agents' episodes with reward functions. The first call's messages are taken as the prompt."""
    try:
        episodes = await gather_or_cancel(
            run.episode(str(each.rollout), new_only=True, as_messages=True) for each in group
        )
        if not (called := [each for each, episode in zip(group, episodes, strict=True) if episode]):
            return [NO_CALL] * len(group)
        episodes = list(filter(None, episodes))
        row = task if isinstance(task, Mapping) else {"task": task}
        columns = {str(key): [own_copy(value) for _ in called] for key, value in row.items()}
        columns |= {
            "prompts": [list(map(_as_in_trl, episode[0]["messages"])) for episode in episodes],
            "completions": list(map(_after_the_prompt, episodes)),
            "completion_ids": [None] * len(called),
        }
        outcomes = await rewards.score(called, columns, episodes[0][0]["policy_version"])
    except Exception as error:
        return [Failed.in_scoring(error)] * len(group)
    return [*outcomes, *[NO_CALL] * (len(group) - len(called))]


def _after_the_prompt(episode: list[dict[str, Any]]) -> list[Message]:
    first, *later = episode
    messages = [
        first["reply"],
        *(message for call in later for message in (*call["messages"], call["reply"])),
    ]
    return list(map(_as_in_trl, messages))


def _as_in_trl(message: Message) -> Message:
    """A message from the HTTP API, in the form that TRL's reward functions and chat templates take."""
    tool_calls = [
        {
            "id": call["id"],
            "type": "function",
            "function": {"name": call["name"], "arguments": call["arguments"]},
        }
        for call in message.pop("tool_calls", [])
    ]
    parts = {"reasoning_content": message.pop("reasoning", None), "tool_calls": tool_calls}
    return message | {key: part for key, part in parts.items() if part}
