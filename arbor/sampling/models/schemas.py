"""Reading the JSON schemas of tools."""

from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

from arbor.sampling.models.chat import Tool

Schema = dict[str, Any]


def parameters_of(tool: Tool) -> Schema:
    return dict(tool["function"].get("parameters") or {})


def definitions(root: Schema) -> Schema:
    return {key: root[key] for key in ("$defs", "definitions") if key in root}


def alternatives(schema: Any, root: Schema) -> list[Schema]:
    """The branches of a schema, with references followed and at most one type each."""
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


def with_plain_types(tool: Tool) -> Tool:
    """For transformers' parser, which casts an argument by its type and does not follow references."""
    parameters = parameters_of(tool)
    with suppress(LookupError, TypeError, AttributeError, RecursionError):
        properties = {
            key: {"anyOf": alternatives(schema, parameters)}
            for key, schema in parameters["properties"].items()
        }
        return tool | {"function": tool["function"] | {"parameters": {"properties": properties}}}
    return tool
