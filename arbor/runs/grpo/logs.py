"""Writing scored rollouts as the lines of a log, which `arbor train --logs` reads back."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

from arbor.algorithms.rollouts import Group, SampledTurn
from arbor.chat.chat import Chat
from arbor.chat.conversation import Conversation, Message
from arbor.chat.dialogue import conversation_of, is_echo
from arbor.runs.grpo.transcripts import turn_lines
from arbor.store.group_table import GroupTable

Json = dict[str, Any]


async def log_of_run(groups: GroupTable, run_id: str, chat: Chat | None) -> AsyncIterator[bytes]:
    """The rollouts with a reward in the run's kept groups, a step at a time."""
    for step in groups.steps(run_id):
        with suppress(FileNotFoundError):  # A live run deletes its oldest groups.
            yield await asyncio.to_thread(_log_of_step, step, await groups.of_step(run_id, step), chat)


def _log_of_step(step: int, groups: dict[int, Group], chat: Chat | None) -> bytes:
    lines = []
    for number, group in groups.items():
        for index, rollout in enumerate(group.rollouts):
            if rollout.total_reward is not None:
                facts = {"reward": rollout.total_reward, "named_rewards": rollout.named_rewards}
                facts |= {"step": step, "group": number, "rollout": index, "task": group.task}
                facts |= {"metadata": json.loads(rollout.metadata or "{}")}
                lines.append(log_lines(rollout.samples, facts, chat))
    return b"".join(lines)


def log_lines(turns: list[SampledTurn], facts: Json, chat: Chat | None = None) -> bytes:
    """A line for each conversation among the turns, so that each reply has weight in exactly one."""
    lines = (json.dumps(line | facts, ensure_ascii=False) + "\n" for line in _conversations(turns, chat))
    return "".join(lines).encode()


def _conversations(turns: list[SampledTurn], chat: Chat | None) -> list[Json]:
    lines: list[Json] = []
    # The whole conversations so far, each with its line. Later turns come first, as they hold earlier ones.
    wholes: list[tuple[Conversation, Json]] = []
    for turn in reversed(turns):
        if not (turn.exchange or chat):
            continue
        *prompt, reply = map(json.loads, turn_lines(turn, chat))
        ending = {"finish_reason": turn.finish_reason}
        if not (asked := conversation_of(turn.exchange)):
            lines.append({"prompt": prompt[0]["content"], "completion": reply["content"]} | ending)
            continue
        if asked.prefilled:
            reply = reply | {"content": prompt.pop()["content"] + reply["content"]}
        holders = (line for whole, line in wholes if _continues(whole, asked, prompt, reply))
        if turn.finish_reason == "stop" and (holder := next(holders, None)):
            holder["messages"][len(prompt)].pop("weight", None)
            continue
        messages = [_in_openai_shape(each, is_trained=False) for each in prompt]
        line: Json = {"messages": [*messages, _in_openai_shape(reply, is_trained=True)]}
        settings = {"tools": asked.tools, "chat_template_kwargs": asked.template_options}
        lines.append(line := line | {name: value for name, value in settings.items() if value} | ending)
        wholes.append((asked, line))
    return lines[::-1]


def _continues(later: Conversation, asked: Conversation, prompt: list[Message], reply: Message) -> bool:
    if (later.tools, later.template_options) != (asked.tools, asked.template_options):
        return False
    if len(later.messages) <= len(prompt) or later.messages[: len(prompt)] != prompt:
        return False
    echo = later.messages[len(prompt)]
    has_reasoning = echo.get("reasoning_content") == reply.get("reasoning_content")
    return echo["role"] == "assistant" and has_reasoning and is_echo(echo, reply)


def _in_openai_shape(message: Message, is_trained: bool) -> Message:
    def as_sent(function: Json) -> Json:
        arguments = function["arguments"]
        return function | {"arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}

    calls = [call | {"function": as_sent(call["function"])} for call in message.get("tool_calls", [])]
    weight = {"weight": 0} if message["role"] == "assistant" and not is_trained else {}
    return message | ({"tool_calls": calls} if calls else {}) | weight
