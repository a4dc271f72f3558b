"""How a chat template lays a reply out, found by having it write replies whose parts are known words."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile
from typing import Any

from arbor.errors import InvalidInput
from arbor.sampling.models.chat import END_THINK, Chat, Conversation, Message

_QUESTION, _REASONING, _CONTENT, _NAME = "probe_question", "probe_reasoning", "probe_content", "probe_name"
_KEY, _OTHER_KEY, _STRING, _NUMBER, _OTHER_NUMBER = "probe_a", "probe_b", "probe_string", 70707, 80808
_TOOL = {"name": _NAME, "description": "A tool.", "parameters": {"type": "object", "properties": {}}}
# A tag is compared as a whole, since two tags may begin or end alike.
_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]*>|.", re.DOTALL)


@dataclass(frozen=True)
class KeyedArguments:
    """Arguments that are written one by one, as in XML or Python, and not as one JSON object."""

    before_first: str
    between: str
    after_key: str
    after_value: str
    quotes: tuple[str, str]


@dataclass(frozen=True)
class CallLayout:
    """The calls of a reply are `opening` NAME `after_name` ARGUMENTS, then `between` NAME ..., `ending`."""

    opening: str
    after_name: str
    # None for one JSON object.
    keyed: KeyedArguments | None
    # None if the template writes only one call.
    between: str | None
    ending: str


@dataclass(frozen=True)
class ReplyLayout:
    # Empty if the model does not begin its reasoning itself: it has none, or the prompt opens or closes it.
    reasoning_opening: str
    reasoning_ending: str
    content_opening: str
    content_ending: str
    # None if the template has no calls, or writes them in a way that is not understood here.
    calls: CallLayout | None


def reply_layout(chat: Chat, template_options: dict[str, Any]) -> ReplyLayout:
    return _reply_layout(chat, json.dumps(template_options, sort_keys=True))


@lru_cache(maxsize=32)
def _reply_layout(chat: Chat, template_options: str) -> ReplyLayout:
    probe = _Probe(chat, json.loads(template_options))
    before_content, _, content_ending = probe.reply(_CONTENT).partition(_CONTENT)
    calls, content_opening = None, ""
    with suppress(InvalidInput, ValueError):
        before_call, _ = probe.reply(calls=[{}]).split(_NAME)
        header = _common(_atoms(before_content), _atoms(before_call))
        calls = _call_layout(probe, before_call.removeprefix(header).lstrip("\n"))
        content_opening = before_content.removeprefix(header)

    # Some templates keep reasoning only beside a call.
    thoughtful, answer = probe.reply(_CONTENT, _REASONING), content_opening + _CONTENT
    if calls and _REASONING not in thoughtful:
        thoughtful, answer = probe.reply("", _REASONING, [{}]), calls.opening + _NAME
    before, kept, after = thoughtful.partition(_REASONING)
    prompt = probe.prompt()
    opening = before.removeprefix(prompt) if kept and before.startswith(prompt) else ""
    ending = after.partition(answer.lstrip())[0].rstrip() if kept else END_THINK
    return ReplyLayout(opening, ending, content_opening, content_ending, calls)


def _call_layout(probe: "_Probe", opening: str) -> CallLayout:
    """Raises ValueError for a layout of another shape."""
    numbers = {_KEY: _NUMBER, _OTHER_KEY: _OTHER_NUMBER}
    _, empty = probe.reply(calls=[{}]).split(_NAME)
    _, filled = probe.reply(calls=[numbers]).split(_NAME)
    if json.dumps(numbers) in filled:
        after_name, ending = filled.split(json.dumps(numbers))
        keyed, empty_call = None, after_name + "{}"
    else:
        ending = _common(_atoms(empty)[::-1], _atoms(filled)[::-1], backwards=True)
        after_name = empty_call = empty.removesuffix(ending)
        keyed = _keyed_arguments(probe, filled.removeprefix(after_name).removesuffix(ending))
    between = None
    with suppress(InvalidInput, ValueError):
        _, to_next_name, _ = probe.reply(calls=[{}, {}]).split(_NAME)
        between = to_next_name.removeprefix(empty_call)
    return CallLayout(opening, after_name, keyed, between, ending)


def _keyed_arguments(probe: "_Probe", two_numbers: str) -> KeyedArguments:
    words = f"{_KEY}|{_OTHER_KEY}|{_NUMBER}|{_OTHER_NUMBER}|{_STRING}"
    before_first, after_key, to_next_key, _, after_value = re.split(words, two_numbers)
    _, to_string, from_string, _, _ = re.split(
        words, probe.reply(calls=[{_KEY: _STRING, _OTHER_KEY: _NUMBER}])
    )
    quotes = to_string.removeprefix(after_key), from_string.removesuffix(to_next_key)
    return KeyedArguments(before_first, to_next_key.removeprefix(after_value), after_key, after_value, quotes)


class _Probe:
    """Gives what the template writes after a question."""

    def __init__(self, chat: Chat, options: dict[str, Any]) -> None:
        self._chat, self._options = chat, options
        self._tools = [{"type": "function", "function": _TOOL}] if chat.writes_tool_calls else []

    def prompt(self) -> str:
        return self._after_question([])

    def reply(self, content: str = "", reasoning: str = "", calls: Iterable[dict[str, Any]] = ()) -> str:
        made = [
            {"id": f"probe{number:04}", "type": "function", "function": {"name": _NAME, "arguments": each}}
            for number, each in enumerate(calls)
        ]
        parts = {"reasoning_content": reasoning, "thinking": reasoning, "tool_calls": made}
        reply = {"role": "assistant", "content": content} | {key: part for key, part in parts.items() if part}
        return self._after_question([reply])

    def _after_question(self, replies: list[Message]) -> str:
        messages = [{"role": "user", "content": _QUESTION}, *replies]
        conversation = Conversation(messages, self._tools, self._options)
        return self._chat.render(conversation, add_generation_prompt=not replies).rpartition(_QUESTION)[2]


def _atoms(text: str) -> list[str]:
    return _TAG_OR_CHARACTER.findall(text)


def _common(first: list[str], second: list[str], backwards: bool = False) -> str:
    shared = [one for one, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]
    return "".join(reversed(shared) if backwards else shared)
