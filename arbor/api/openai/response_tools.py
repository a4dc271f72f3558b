"""The Responses API's tools. A model knows only plain functions, so each kind is shown to it as those."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from arbor.api.messages import Name, Text, joined
from arbor.api.openai.requests import Ignored
from arbor.api.openai.tools import Function, function_name, none_if_hosted
from arbor.config.section import Section
from arbor.errors import InvalidInput

# The one argument of the function that stands for a custom tool.
CUSTOM_INPUT = "input"


class _HostedOptions(Section):
    # With no hosted search for tools, a deferred tool is listed from the start.
    defer_loading: Ignored = None
    allowed_callers: Ignored = None
    runs_async: Ignored = Field(default=None, alias="async")


class FunctionTool(Function, _HostedOptions):
    type: Literal["function"]
    output_schema: Ignored = None

    def as_function(self) -> Function:
        return self


class InputFormat(Section):
    type: Literal["text", "grammar"]
    syntax: Name | None = None
    definition: Text | None = None


class CustomTool(_HostedOptions):
    """A tool whose input is free text. The model is shown the text's grammar, but is not held to it."""

    type: Literal["custom"]
    name: Name
    description: Text | None = None
    format: InputFormat | None = None

    def as_function(self) -> Function:
        text = {"type": "string"}
        if self.format and self.format.definition:
            text["description"] = f"Text in this {self.format.syntax} grammar:\n{self.format.definition}"
        parameters = {"type": "object", "properties": {CUSTOM_INPUT: text}, "required": [CUSTOM_INPUT]}
        return Function(name=self.name, description=self.description, parameters=parameters)


class Namespace(Section):
    type: Literal["namespace"]
    name: Name
    description: Text = ""
    tools: list[Annotated[FunctionTool | CustomTool, Field(discriminator="type")]]


_OwnTool = Annotated[FunctionTool | CustomTool | Namespace, Field(discriminator="type")]
ResponseTool = Annotated[_OwnTool | None, none_if_hosted("function", "custom", "namespace")]


@dataclass(frozen=True)
class DeclaredTool:
    tool: FunctionTool | CustomTool
    namespace: Namespace | None = None

    def as_function(self) -> Function:
        function = self.tool.as_function()
        if not self.namespace:
            return function
        name = function_name(self.namespace.name, function.name)
        description = joined([self.namespace.description, function.description or ""])
        return function.model_copy(update={"name": name, "description": description})


def by_function_name(tools: Iterable[ResponseTool]) -> dict[str, DeclaredTool]:
    """Each tool by the name under which the model calls it. One that is declared again replaces the first."""
    declared: dict[str, DeclaredTool] = {}
    for entry in filter(None, tools):
        namespace, members = (entry, entry.tools) if isinstance(entry, Namespace) else (None, [entry])
        for tool in members:
            name = function_name(namespace.name if namespace else None, tool.name)
            if name in declared and declared[name].tool.name != tool.name:
                raise InvalidInput(f"tools: two tools would both be called {name}")
            declared[name] = DeclaredTool(tool, namespace)
    return declared
