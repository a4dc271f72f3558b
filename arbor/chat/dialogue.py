"""Storing what was said in a turn, and reading a rollout's turns as one conversation."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from zlib import crc32

from arbor.algorithms.rollouts import Exchange
from arbor.chat.conversation import Conversation, Message, make_message
from arbor.protocol.solving import one_line
from arbor.protocol.tokens import TokenChain

# The role under which a plain-text prompt is stored, since such a prompt has no messages.
PROMPT = "prompt"


def exchanges_of(prompt: Conversation | str, replies: Iterable[Message]) -> list[Exchange]:
    """For each reply, the record to store: the prompt's messages and then that reply, as lines of JSON."""
    if isinstance(prompt, str):
        messages, setting = [make_message(PROMPT, prompt)], None
    else:
        others = {name: value for name, value in vars(prompt).items() if name != "messages"}
        messages, setting = prompt.messages, TokenChain.of_text(json.dumps(others))
    lines = "".join(json.dumps(message) + "\n" for message in messages)
    return [Exchange(TokenChain.of_text(lines + json.dumps(reply)), setting) for reply in replies]


def conversation_of(exchange: Exchange | None) -> Conversation | None:
    """Rebuild the prompt's conversation from a stored prompt and reply. None if it was plain text."""
    if not (exchange and exchange.setting):
        return None
    *messages, _ = map(json.loads, lines_of(exchange))
    return Conversation(messages, **json.loads(exchange.setting.text()))


def reply_of(exchange: Exchange) -> Message:
    return dict(json.loads(lines_of(exchange)[-1]))


def lines_of(exchange: Exchange) -> list[str]:
    return exchange.messages.text().split("\n")


def label_of(exchange: Exchange | None) -> str | None:
    """A name for a turn's task: the start of its last message, and a digest of its whole prompt."""
    if not exchange:
        return None
    prompt = lines_of(exchange)[:-1]
    text = json.loads(prompt[-1]).get("content", "")
    return f"{one_line(str(text))} #{crc32(''.join(prompt).encode()):08x}"


@dataclass(frozen=True)
class DialogueTurn:
    # The index of the earlier turn whose conversation this turn continues.
    continues: int | None
    # The messages of this turn's prompt that no earlier turn had.
    messages: list[Message]
    reply: Message


class _MessageNode:
    """One message in the prefix tree of the prompts of a rollout's turns."""

    def __init__(self) -> None:
        self.children: dict[str, _MessageNode] = {}
        # The replies that were sampled right after this message, by the index of their turn.
        self.replies: dict[int, Message] = {}
        # If this message is an earlier reply that the agent sent back, the index of that reply's turn.
        self.follows_turn: int | None = None


def dialogue(turns: Iterable[list[str]]) -> Iterator[DialogueTurn]:
    """Yield each model call's messages that no earlier call had. A call is JSON lines: prompt, then reply."""
    root = _MessageNode()
    plain_text = ""
    for index, (*lines, last_line) in enumerate(turns):
        node = root
        continues = None
        new = []
        for line in lines:
            if line not in node.children:
                node.children[line] = _MessageNode()
                message = json.loads(line)
                replies = node.replies if message["role"] == "assistant" else {}
                echoes = [turn for turn, each in replies.items() if is_echo(message, each)]
                node.children[line].follows_turn = max(echoes or replies, default=None)
                if not echoes:
                    new.append(message)
            node = node.children[line]
            if node.follows_turn is not None:
                continues = node.follows_turn
        reply = node.replies[index] = json.loads(last_line)
        if new and new[0]["role"] == PROMPT:
            text = new[0]["content"]
            shared = len(os.path.commonprefix([plain_text, text]))  # noqa: RUF071 (the arguments are not paths)
            continues = index - 1 if shared else None
            new = [make_message(PROMPT, text[shared:])]
            plain_text = text + reply["content"]
        yield DialogueTurn(continues, new, reply)


def is_echo(message: Message, reply: Message) -> bool:
    """Whether `message` is `reply` sent back, perhaps trimmed, without reasoning or with new call ids."""

    def essence(each: Message) -> tuple[str, list[object]]:
        return each["content"].strip(), [call["function"] for call in each.get("tool_calls", [])]

    return essence(message) == essence(reply)
