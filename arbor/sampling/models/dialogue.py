"""A rollout's turns as a conversation, in which each turn has only the messages that are new."""

import re
from dataclasses import dataclass

from arbor.sampling.models.chat import Chat
from arbor.sampling.models.conversation import Message, Tool, said
from arbor.sampling.models.parsing import Part, ReplyParser


@dataclass(frozen=True)
class Exchange:
    # The earlier turn whose conversation this one goes on with, counted from 0.
    continues: int | None
    messages: list[Message]
    reply: Message


class Dialogue:
    """Only tokens are stored, so this reads the messages off their text."""

    def __init__(self, chat: Chat) -> None:
        self._roles, self._marks, self._reasoning = chat.role_marks, chat.marks, chat.layout.reasoning
        # Each conversation so far and each of its beginnings, as a tree. A node is its number.
        self._nodes: dict[tuple[int, str, str], int] = {}
        # The turn that has replied at a node.
        self._replies: dict[int, int] = {}
        self._turns = 0

    def add(self, prompt: str, new_text: str, reply: str) -> Exchange:
        """`new_text` is where the prompt departs from the last turn. It is shown if no roles are marked."""
        turn, self._turns = self._turns, self._turns + 1
        if not (messages := self._roles.split(prompt)):
            continues = turn - 1 if new_text != prompt else None
            return Exchange(continues, [said("prompt", new_text)], said("assistant", reply))
        node, continues, new = 0, None, []
        for place, (role, text) in enumerate(messages, start=1):
            # Templates rewrite earlier replies, as when they drop reasoning, so those count as equal.
            key = node, role, "" if role == "assistant" else text
            if key not in self._nodes:
                self._nodes[key] = len(self._nodes) + 1
                new.append((role, text))
            node = self._nodes[key]
            continues = self._replies.get(node, continues) if place < len(messages) else continues
        self._replies[node] = turn
        tools = _tools_named_in(prompt)
        shown = [
            self._message(role, self._roles.without_ending(role, text), tools) for role, text in new[:-1]
        ]
        if self._reasoning and self._reasoning.is_opened_by(prompt):
            parsed = self._reply(reply, "opened", tools)
        else:
            parsed = self._message("assistant", messages[-1][1] + reply, tools)
        return Exchange(continues, [each for each in shown if each != said("system")], parsed)

    def _message(self, role: str, text: str, tools: list[Tool]) -> Message:
        if role != "assistant":
            return said(role, text.strip())
        # The opening of its reasoning may be left out, or be part of the role's mark.
        marks = self._reasoning
        is_opened = (
            marks and marks.opening.strip() not in text and text.lstrip().startswith(marks.ending.strip())
        )
        return self._reply(text.lstrip("\n"), "opened" if is_opened else "start", tools)

    def _reply(self, text: str, part: Part, tools: list[Tool]) -> Message:
        reply = ReplyParser(self._marks, part, tools).finish(text, has_ended=True)
        calls = [vars(call) for call in reply.tool_calls]
        return said("assistant", reply.content.strip(), reasoning=reply.reasoning.strip(), tool_calls=calls)


def _tools_named_in(prompt: str) -> list[Tool]:
    """The parser takes calls only if there are tools, and bare JSON only if it names one of them."""
    return [{"function": {"name": name}} for name in {"", *re.findall(r'"name": "([\w.-]+)"', prompt)}]
