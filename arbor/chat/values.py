"""Reading the values of a tool call's arguments, in the types that its schema declares."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from arbor.chat.branches import JSON_TYPES, Branch, branches
from arbor.chat.conversation import Tool
from arbor.chat.lark import fits
from arbor.chat.schemas import normalised, parameters_of

_WORDS = {"True": "true", "False": "false", "None": "null"}
_DEPTH = {"[": 1, "{": 1, "]": -1, "}": -1}


def read_value(text: str, start: int = 0, quote: str = "") -> tuple[Any, int]:
    """Return the value that begins at `start`, and the index at which it ends. Raises ValueError.

    Templates write JSON, Python, or a mixture. Some leave keys bare, and quote strings with the tag `quote`.
    """
    tagged = "{0}(?P<tagged>.*?){0}|".format(re.escape(quote)) if quote else ""
    lexeme = re.compile(
        rf"""\s*(?:{tagged}(?P<json>"(?:[^"\\]|\\.)*+")|(?P<python>'(?:[^'\\]|\\.)*+')"""
        r"|(?P<key>[^\s:,{}\[\]]++(?=\s*:))|(?P<other>[\w.+-]+|[:,{}\[\]]))",
        re.DOTALL,
    )
    parts: list[str] = []
    depth = 0
    while not parts or depth > 0:
        if not (found := lexeme.match(text, start)):
            raise ValueError("no value")
        start, kind = found.end(), found.lastgroup
        assert kind
        if kind == "python":
            parts.append(json.dumps(_python_string(found[kind])))
        elif kind in ("tagged", "key"):
            parts.append(json.dumps(found[kind]))
        else:
            parts.append(_WORDS.get(found[kind], found[kind]))
            depth += _DEPTH.get(found[kind], 0)
    return _require_encodable(json.loads(" ".join(parts), strict=False)), start


def read_json(text: str, start: int) -> tuple[Any, int]:
    """Return the strict JSON value that begins at `start`, and the index at which it ends."""
    value, end = json.JSONDecoder().raw_decode(text, start)
    return _require_encodable(value), end


def with_declared_types(arguments: dict[str, Any], tool: Tool | None, quoted: bool) -> dict[str, Any]:
    """Convert the arguments that were read as text, such as "5", to the types of their schemas.

    `quoted` says that the model marks its strings, which then stay strings wherever the schema allows one.
    """
    root = normalised(parameters_of(tool) if tool else {}, lenient=True)

    def read_as(branch: Branch) -> tuple[int, dict[str, Any]]:
        """The arguments as one alternative of the schema has them, after the count of those that misfit."""
        misfits, typed = len(branch.required.keys() - arguments.keys()), {}
        for key, value in arguments.items():
            options = branches(branch.member(key), root)
            typed[key] = value = _as_one_of(options, value, quoted) if isinstance(value, str) else value
            misfits += key not in branch.keys or not any(_may_be(each, value) for each in options)
        return misfits, typed

    objects = [each for each in branches(root, root) if each.type == "object"] or [Branch("object", ())]
    return min(map(read_as, objects), key=lambda reading: reading[0])[1]


def _may_be(branch: Branch, value: Any) -> bool:
    return branch.type == JSON_TYPES[type(value)] and (not branch.choices or value in branch.choices)


def _as_one_of(options: list[Branch], text: str, quoted: bool) -> Any:
    allows_strings = any(each.type == "string" for each in options)
    if (quoted and (allows_strings or not options)) or isinstance(value := as_literal(text), str):
        return text
    # Where a string is allowed too, a text such as 75011 is a number only if the schema allows that number.
    own = (each for each in options if _may_be(each, value))
    if not allows_strings or any(isinstance(value, list | dict) or fits(value, each.schema) for each in own):
        return value
    return text


def as_literal(text: str) -> Any:
    """The value that the whole text spells, or else the text."""
    with suppress(ValueError, RecursionError):
        value, end = read_value(text)
        if not text[end:].strip():
            return value
    return text


def _python_string(literal: str) -> str:
    try:
        return str(ast.literal_eval(literal.replace("\n", "\\n")))
    except SyntaxError as error:
        raise ValueError(error) from None


def _require_encodable(value: Any) -> Any:
    """Raise ValueError for a value that a JSON response cannot carry, such as 1e999 or a lone surrogate."""
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value
