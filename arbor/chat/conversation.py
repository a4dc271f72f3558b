"""What a prompt is made of."""

import hashlib
import json
from dataclasses import dataclass, field
from typing import Any

# Both are in the form that transformers' templates take.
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
    # Whether the last message is the beginning of the reply, which the model goes on with.
    prefilled: bool = False


Prompt = Conversation | str | list[int]


def make_message(role: str, content: str = "", **parts: Any) -> Message:
    """Empty parts are left out, since templates test for their keys."""
    return {"role": role, "content": content} | {key: part for key, part in parts.items() if part}


def prompt_key(prompt: Prompt) -> bytes:
    return _digest(prompt.messages if isinstance(prompt, Conversation) else prompt)


def reply_key(content: str, tool_calls: list[ParsedToolCall]) -> bytes:
    """Appended to `prompt_key`, it makes the key by which a rollout posted as text finds its sample."""
    return _digest([content, [[call.name, call.arguments] for call in tool_calls]])


def _digest(value: object) -> bytes:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=12).digest()
