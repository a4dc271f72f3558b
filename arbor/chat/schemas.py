"""Reading and reshaping the JSON schemas of tools."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

from arbor.chat.conversation import Tool
from arbor.chat.values import JSON_TYPES

Schema = dict[str, Any]


def parameters_of(tool: Tool) -> Schema:
    return dict(tool["function"].get("parameters") or {})


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The branches of a schema, each with at most one type. References are looked up in `root`."""
    if not isinstance(schema, dict):
        return [{}]
    for key in ("$ref", "anyOf", "oneOf", "allOf", "type"):
        match key, schema.get(key):
            case "$ref", str(path):
                branches = [reduce(getitem, path.split("/")[1:], root)]
            case ("anyOf" | "oneOf", list(branches)) | ("allOf", [_] as branches):
                pass
            case "type", list(types):
                branches = [{"type": each} for each in types]
            case _:
                continue
        beside = {other: value for other, value in schema.items() if other != key}
        return [each for branch in branches for each in alternatives(beside | branch, root)]
    return [schema]


def choices_of(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def standing_alone(part: Schema, root: Schema) -> Schema:
    """Make a part of a schema self-contained, by embedding the `root` that its references point into."""
    if '"$ref"' not in json.dumps(part):
        return part
    whole = part | {"$defs": {"root": root}}
    return dict(with_keyword_changed(whole, "$ref", lambda path: path.replace("#", "#/$defs/root", 1)))


def with_keyword_changed(schema: Any, keyword: str, change: Callable[[str], str | None]) -> Any:
    """Copy a schema with `change` applied to every value of `keyword`. A result of None drops the keyword."""
    if isinstance(schema, list):
        return [with_keyword_changed(each, keyword, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    changed = {key: with_keyword_changed(value, keyword, change) for key, value in schema.items()}
    if isinstance(changed.get(keyword), str):
        text = change(changed.pop(keyword))
        if text is not None:
            changed[keyword] = text
    return changed


def argument_types(name: str, tools: list[Tool]) -> dict[str, set[str]]:
    """The JSON types that each argument of the named tool may have. An integer counts as a number."""
    with suppress(LookupError, TypeError, AttributeError, RecursionError, StopIteration):
        root = parameters_of(next(tool for tool in tools if tool["function"]["name"] == name))
        return {
            key: {kind for each in alternatives(schema, root) for kind in _types(each)}
            for branch in alternatives(root, root)
            for key, schema in branch["properties"].items()
        }
    return {}


def _types(schema: Schema) -> list[str]:
    if "type" not in schema:
        return [JSON_TYPES[type(each)] for each in choices_of(schema) or []]
    kind = schema["type"].replace("integer", "number")
    return [kind, "null"] if schema.get("nullable") else [kind]
