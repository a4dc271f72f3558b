"""Reading the values of a tool call's arguments."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

_WORDS = {"True": "true", "False": "false", "None": "null"}
_DEPTH = {"[": 1, "{": 1, "]": -1, "}": -1}
JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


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


def as_declared_type(text: Any, types: set[str], quoted: bool) -> Any:
    """Convert an argument that was read as text, such as "5", to one of the `types` of its schema.

    Empty `types` allow any type. `quoted` says that the model marked the text as a string, so it stays a
    string wherever the schema allows one.
    """
    if not isinstance(text, str) or types == {"string"} or (quoted and (not types or "string" in types)):
        return text
    with suppress(ValueError, RecursionError):
        value, end = read_value(text)
        fits = "string" not in types or JSON_TYPES[type(value)] in types
        if fits and not isinstance(value, str) and not text[end:].strip():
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
