"""Taking out the nulls that Arrow adds to conversations, and that stay in any file written from its tables.

Arrow gives all objects at one place in a column the same keys, and fills in the missing ones with null.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

Object = dict[str, Any]
# JSON schema keywords whose values are literal data, so a null in them is real and was not added by Arrow.
_SCHEMA_VALUES = ("default", "const", "enum", "examples")


def remove_padding(rows: list[Any]) -> None:
    """Remove the nulls that Arrow added to the rows' messages and tools, in place. Doubtful nulls stay."""
    calls, tools = [], []
    for found in _messages_and_tools(rows):
        if "role" in found:
            _drop_nulls(found)
            for part in _objects_in(found.get("content")) + _objects_in(found.get("tool_calls")):
                _drop_nulls(part)
                if isinstance(function := part.get("function", part), dict):
                    calls.append(function)
        else:
            tools.append(found)
    _drop_nulls_of_schemas(tools)
    _drop_other_tools_arguments([call for call in calls if isinstance(call.get("arguments"), dict)])


def _messages_and_tools(value: Any) -> Iterator[Object]:
    if isinstance(value, list):
        for each in value:
            is_object = isinstance(each, dict)
            if is_object and (_is_message(each) or (each.get("type") == "function" and "function" in each)):
                yield each
            elif is_object or isinstance(each, list):
                yield from _messages_and_tools(each)
    elif isinstance(value, dict):
        for each in value.values():
            yield from _messages_and_tools(each)


def _is_message(value: Object) -> bool:
    return "role" in value and ("content" in value or "tool_calls" in value)


def _objects_in(value: Any) -> list[Object]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def _drop_nulls(value: Object) -> None:
    for key in [key for key, part in value.items() if part is None and key != "content"]:
        del value[key]


def _drop_nulls_of_schemas(schemas: list[Object]) -> None:
    """Remove the nulls that Arrow added to JSON schemas, which are all at the same path in different tools.

    `default: null` is removed only if another of the schemas has a real default, which would explain it.
    """
    has_defaults = any(schema.get("default") is not None for schema in schemas)
    within = defaultdict[str, list[Object]](list)
    for schema in schemas:
        for key, part in list(schema.items()):
            if part is None and (key != "default" or has_defaults):
                del schema[key]
            elif key not in _SCHEMA_VALUES:
                within[key] += [part] if isinstance(part, dict) else _objects_in(part)
    for parts in filter(None, within.values()):
        _drop_nulls_of_schemas(parts)


def _drop_other_tools_arguments(calls: list[Object]) -> None:
    """Remove an argument that is null in all of a tool's calls, if another tool's calls give it a value."""
    if len({frozenset(call["arguments"]) for call in calls}) > 1:
        return
    users = defaultdict[str, set[str]](set)
    for call in calls:
        for key, value in call["arguments"].items():
            if value is not None:
                users[key].add(str(call.get("name")))
    for call in calls:
        for key in [key for key, names in users.items() if str(call.get("name")) not in names]:
            del call["arguments"][key]
