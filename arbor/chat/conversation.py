"""The types of prompts and messages, and the keys that identify a prompt and a reply by their text."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

# Messages and tools are plain dicts in the form that transformers' chat templates take.
Message = dict[str, Any]
Tool = dict[str, Any]


@dataclass(frozen=True)
class ParsedToolCall:
    name: str
    arguments: Any


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: list[Tool] = field(default_factory=list)
    template_options: dict[str, Any] = field(default_factory=dict)
    # Whether the last message is the beginning of the reply, which the model is to continue.
    prefilled: bool = False
    # Whether the first message is for this turn alone, as the Responses API's `instructions` are.
    has_instructions: bool = False


Prompt = Conversation | str | list[int]


def make_message(role: str, content: str = "", **parts: Any) -> Message:
    """Build a message without its empty parts, since templates test whether a key is present."""
    return {"role": role, "content": content} | {key: part for key, part in parts.items() if part}


def prompt_key(prompt: Prompt) -> bytes:
    return _digest(prompt.messages if isinstance(prompt, Conversation) else prompt)


def reply_key(content: str, tool_calls: list[ParsedToolCall]) -> bytes:
    """A hash of a reply, used to look up its sampled tokens when a client sends back only its text."""
    return _digest([content, [[call.name, call.arguments] for call in tool_calls]])


def _digest(value: object) -> bytes:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=12).digest()
