"""Reading tool calls out of a reply's text, in the layout of a chat template."""

import re
from abc import ABC, abstractmethod
from typing import Any

import regex

from arbor.chat import marks
from arbor.chat.conversation import ParsedToolCall, Tool
from arbor.chat.features import NAME
from arbor.chat.layout import TAG, CallLayout, KeyedArguments
from arbor.chat.marks import GAP, NEVER, loose_pattern
from arbor.chat.values import as_literal, read_json, read_value, with_declared_types

_KEY = r"""(?=\S)(?P<key>[^\n<>"'(){}\[\]]{1,256}?)"""
# Matches a call's opening if the call is one JSON object, as in `{"name": "`, and captures the name's key.
_OBJECT_OPENING = re.compile(r'\{\s*"(\w+)":\s*"$')


def call_reader(layout: CallLayout) -> "CallReader":
    is_object = _OBJECT_OPENING.search(layout.opening) and not layout.keyed and "}" in layout.ending
    return _ObjectCalls(layout) if is_object else _NamedCalls(layout)


def can_read_key(key: str, layout: KeyedArguments) -> bool:
    """Whether an argument of this name can be told from the marks around it."""
    return bool(regex.fullmatch(_KEY, key)) and key == key.strip() and layout.around_other[0][:1] not in key


class CallReader(ABC):
    """Finds tool calls in a reply. A call has a head, which marks its start, and a body of arguments."""

    def __init__(self, head: str, next_head: str | None, ending: str) -> None:
        """The regexes match before the first tool call's arguments, before later ones, and after the last."""
        self.head = head
        self._head = regex.compile(head)
        self._ending = regex.compile(GAP + ending if ending else "")
        self._next_head = regex.compile(rf"{GAP}{next_head}" if next_head else NEVER)

    def read(self, text: str, tools: list[Tool], has_ended: bool) -> tuple[list[ParsedToolCall], str]:
        """Return the calls and the text around them. Raises ValueError if a call is malformed or cut off."""
        calls, around, place = [], "", 0
        while head := self._head.search(text, place):
            around += text[place : head.start()]
            while head:
                call, place = self._body(text, head, tools)
                calls.append(call)
                head = self._next_head.match(text, place)
            # A model that ends its turn before the last closing tag has still made its call.
            if not (ending := self._ending.match(text, place, partial=has_ended)):
                raise ValueError("the call does not end")
            place = ending.end()
        return calls, around + text[place:]

    @abstractmethod
    def _body(self, text: str, head: regex.Match[str], tools: list[Tool]) -> tuple[ParsedToolCall, int]:
        """Return the call that follows `head`, and the index at which its arguments end."""


class _ObjectCalls(CallReader):
    """Reads calls that are each one JSON object, whose keys may come in any order."""

    def __init__(self, layout: CallLayout) -> None:
        inner = _OBJECT_OPENING.search(layout.opening)
        assert inner
        self._name_key = inner[1]
        self._arguments_key = re.findall(r"\w+", layout.after_name)[-1]
        opening = loose_pattern(layout.opening[: inner.start()])
        # Without an opening tag, a call is told from other JSON only by its keys and a known tool's name.
        self._is_bare = not opening
        keys = rf'{GAP}"(?:{self._name_key}|{self._arguments_key}|type)"'
        head = rf"{opening}{GAP}(?P<body>\{{)" if opening else rf"{marks.PYTHON_TAG}(?P<body>\{{){keys}"
        between = layout.between and loose_pattern(layout.between.partition("}")[2].removesuffix(inner[0]))
        next_head = None if between is None else rf"{between}{GAP}(?P<body>\{{)"
        super().__init__(head, next_head, loose_pattern(layout.ending.partition("}")[2]))

    def _body(self, text: str, head: regex.Match[str], tools: list[Tool]) -> tuple[ParsedToolCall, int]:
        fields, end = read_json(text, head.start("body"))
        name = fields.pop(self._name_key, None)
        is_declared = self._arguments_key in fields and name in [tool["function"]["name"] for tool in tools]
        if (arguments := fields.pop(self._arguments_key, None)) is None:
            arguments = {}
        arguments = as_literal(arguments) if isinstance(arguments, str) else arguments
        if not isinstance(name, str) or fields.keys() - {"type", "id"} or (self._is_bare and not is_declared):
            raise ValueError("the object is no call")
        return _typed_call(name, arguments, tools), end


class _NamedCalls(CallReader):
    """Reads calls that each have the tool's name between tags, followed by the arguments."""

    def __init__(self, layout: CallLayout) -> None:
        self._keyed = layout.keyed
        head = loose_pattern(f"{layout.opening} {NAME} {layout.after_name}")
        ending = loose_pattern(layout.ending)
        next_head = layout.between and loose_pattern(f"{layout.between} {NAME} {layout.after_name}")
        super().__init__(marks.HARMONY_CALL if marks.is_harmony(layout) else head, next_head, ending)
        first_line = loose_pattern(layout.ending.strip().partition("\n")[0])
        self._after_call = "|".join(filter(None, [next_head, first_line, r"\Z"]))

    def _body(self, text: str, head: regex.Match[str], tools: list[Tool]) -> tuple[ParsedToolCall, int]:
        name, start = head["name"], head.end()
        if self._keyed:
            arguments, end = self._keyed_arguments(text, start, self._keyed)
            return _typed_call(name, arguments, tools, self._keyed.quotes_strings), end
        arguments, end = read_json(text, len(text) - len(text[start:].lstrip()))
        return _typed_call(name, arguments, tools), end

    def _keyed_arguments(self, text: str, place: int, layout: KeyedArguments) -> tuple[dict[str, Any], int]:
        before_string, after_string = layout.around_string
        before_other, after_other = layout.around_other
        # If the template escapes strings, they are parsed as literals, so no opening tag is looked for.
        opens_string = NEVER if layout.escapes else marks.opening_pattern(before_string)
        key = rf"{GAP}{_KEY}{GAP}(?:(?P<string>{opens_string})|{marks.opening_pattern(before_other)})"
        first = GAP + loose_pattern(layout.before_first) + key
        later = GAP + loose_pattern(layout.between) + key
        # A string may contain its closing mark, so the mark counts only before another key or the call's end.
        what_follows = f"{later}|{GAP}(?:{self._after_call})"
        string_end = regex.compile(f"{marks.closing_pattern(after_string)}(?={what_follows})")
        quote = after_string if re.fullmatch(TAG, after_string) and not after_other else ""
        arguments: dict[str, Any] = {}
        while found := regex.compile(later if arguments else first).match(text, place):
            if found["string"] is not None:
                end = string_end.search(text, found.end())
                value = text[found.end() : end.start() if end else None]
                if not layout.quotes_strings and self._next_head.search(value):
                    raise ValueError("an argument runs on into the next call")
            else:
                value, place = read_value(text, found.end(), quote)
                end = regex.compile(rf"{GAP}{loose_pattern(after_other)}").match(text, place)
            if not end or found["key"] in arguments:
                raise ValueError("an argument does not end, or is given twice")
            arguments[found["key"]], place = value, end.end()
        return arguments, place


def _typed_call(name: str, arguments: Any, tools: list[Tool], quoted: bool = True) -> ParsedToolCall:
    if not isinstance(arguments, dict):
        raise ValueError("the arguments are no object")
    tool = next((each for each in tools if each["function"]["name"] == name), None)
    return ParsedToolCall(name, with_declared_types(arguments, tool, quoted))
