"""Tools, the choice among them, and response formats, as both Chat Completions and Responses send them."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from arbor.api.messages import JsonObject, Name, Text
from arbor.chat.branches import Schema
from arbor.chat.grammar import ReplyRules
from arbor.config.section import Section
from arbor.errors import InvalidInput


class Function(Section):
    name: Name
    description: Text | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None

    def tool(self) -> dict[str, Any]:
        return {
            "type": "function",
            "function": self.model_dump(include={"name", "description", "parameters"}, exclude_none=True),
        }


# The types of the tools that OpenAI or Anthropic would run itself, by their SDKs. A type may end in a date.
# A client may run `tool_search` too, but needs none, since deferred tools are listed from the start.
_HOSTED = re.compile(
    "(web_search|web_fetch|file_search|tool_search|code_interpreter|code_execution|image_generation"
    "|mcp|programmatic_tool_calling|advisor|clock|wait|video_read)(_.*)?"
)


def none_if_hosted(*usable: str) -> BeforeValidator:
    """A validator that reads a hosted tool as None, and refuses a tool of any other type but the `usable`.

    An agent never runs a hosted tool itself, so it cannot tell one that is left out from one never called.
    """

    def check(tool: Any) -> Any:
        kind = tool.get("type") if isinstance(tool, dict) else None
        if not isinstance(kind, str) or kind in usable:
            return tool
        if _HOSTED.fullmatch(kind):
            return None
        raise ValueError(f"a tool of type {kind} is not supported; describe it as a function with a schema")

    return BeforeValidator(check)


def _flattened(choice: Any) -> Any:
    """Turn Chat Completions' `{"type": "function", "function": {...}}` into the flat form of Responses."""
    if isinstance(choice, dict) and isinstance(kind := choice.get("type"), str):
        nested = choice.get(kind)
        return {"type": kind, **nested} if isinstance(nested, dict) else choice
    return choice


def _require_own_tool(choice: Any) -> Any:
    if isinstance(choice, dict) and (kind := choice.get("type")) not in (
        "function",
        "custom",
        "allowed_tools",
    ):
        raise ValueError(f"only a function can be asked for, not a tool of type {kind}")
    return choice


def function_name(namespace: str | None, name: str) -> str:
    """The name under which a model calls a tool, since no chat template has namespaces."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


class NamedTool(Section):
    type: Literal["function", "custom"]
    name: Name
    namespace: Name | None = None

    @property
    def function(self) -> str:
        return function_name(self.namespace, self.name)


class AllowedTools(Section):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: list[
        Annotated[NamedTool | None, none_if_hosted("function", "custom"), BeforeValidator(_flattened)]
    ]


ToolChoice = Annotated[
    Literal["auto", "none", "required"] | NamedTool | AllowedTools,
    BeforeValidator(_flattened),
    BeforeValidator(_require_own_tool),
]


class JsonSchema(Section):
    name: Text | None = None
    description: Text | None = None
    definition: JsonObject | None = Field(default=None, alias="schema")
    strict: bool | None = None


def response_schema(
    kind: Literal["text", "json_object", "json_schema"], schema: JsonSchema | None
) -> Schema | None:
    if kind == "json_schema":
        if not schema or schema.definition is None:
            raise InvalidInput("a format of type json_schema needs a schema")
        return schema.definition
    return {"type": "object"} if kind == "json_object" else None


def reply_rules(
    functions: list[Function], choice: ToolChoice, parallel_calls: bool, schema: Schema | None
) -> ReplyRules:
    names = {function.name for function in functions}
    only = None
    mode: Literal["auto", "none", "required"]
    match choice:
        case NamedTool():
            mode, only, parallel_calls = "required", frozenset([choice.function]), False
        case AllowedTools():
            mode, only = choice.mode, frozenset(tool.function for tool in choice.tools if tool)
        case _:
            mode = choice
    if unknown := sorted((only or set()) - names):
        raise InvalidInput(f"tool_choice names {unknown[0]}, which is not one of the tools")
    if mode == "required" and not (names if only is None else only):
        raise InvalidInput("tool_choice requires a call, but there are no tools")
    strict = frozenset(function.name for function in functions if function.strict)
    return ReplyRules(mode, only, strict, parallel_calls, schema)
