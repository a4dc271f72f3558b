"""Validating a request to Anthropic's /v1/messages, and translating it into a chat completion request."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt

from arbor.api.messages import JsonObject, Name, Text, joined, without_media
from arbor.api.openai.chat import ChatBody
from arbor.api.openai.delivery import Json
from arbor.api.openai.requests import Ignored, Stops
from arbor.api.openai.tools import none_if_hosted
from arbor.config.section import Section

# Claude Code begins its system prompt with this line, which is meant for Anthropic's servers. It differs from
# task to task, so prompts that had it would share no prefix.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")


class AnthropicTool(Section):
    type: Literal["custom"] = "custom"
    name: Name
    description: Text | None = None
    input_schema: JsonObject
    strict: bool | None = None
    # With no hosted search for tools, a deferred tool is listed from the start.
    defer_loading: Ignored = None
    allowed_callers: Ignored = None
    input_examples: Ignored = None
    cache_control: Ignored = None
    eager_input_streaming: Ignored = None

    def as_chat(self) -> Json:
        function = self.model_dump(include={"name", "description", "strict"})
        return {"type": "function", "function": function | {"parameters": self.input_schema}}


OwnTool = Annotated[AnthropicTool | None, none_if_hosted("custom")]


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


# Content blocks ignore unknown keys, because clients echo whole replies, with `citations` and the like.
class TextBlock(BaseModel):
    type: Literal["text"]
    text: Text


TextBlocks = Annotated[list[TextBlock], BeforeValidator(_as_blocks)]


class ToolReference(BaseModel):
    """A tool that the agent's own search for tools has found."""

    type: Literal["tool_reference"]
    tool_name: Name

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} is available."


class SearchResult(BaseModel):
    type: Literal["search_result"]
    title: Text
    source: Text
    content: TextBlocks

    @property
    def text(self) -> str:
        return joined([self.title, self.source, *(block.text for block in self.content)])


class PlainSource(BaseModel):
    type: Literal["text"]
    data: Text


class Document(BaseModel):
    type: Literal["document"]
    title: Text | None = None
    context: Text | None = None
    source: PlainSource

    @property
    def text(self) -> str:
        return joined([self.title or "", self.context or "", self.source.data])


Readable = TextBlock | ToolReference | SearchResult | Document
_ReadableBlocks = Annotated[
    list[Annotated[Readable, Field(discriminator="type")]], BeforeValidator(_as_blocks)
]


class RedactedThinking(BaseModel):
    type: Literal["redacted_thinking"]


class ChangedTool(BaseModel):
    name: Name | None = None
    definition: OwnTool = None


class ToolChange(BaseModel):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


class ThinkingBlock(BaseModel):
    type: Literal["thinking"]
    thinking: Text


class ToolUse(BaseModel):
    type: Literal["tool_use"]
    id: Text
    name: Name
    input: JsonObject


class ToolResult(BaseModel):
    type: Literal["tool_result"]
    tool_use_id: Text
    content: Annotated[_ReadableBlocks, BeforeValidator(without_media)] = []
    is_error: bool | None = None

    def as_chat(self) -> Json:
        # Chat templates have no flag for a failed tool, so the result's text says that it failed.
        text = ("Error: " if self.is_error else "") + joined(block.text for block in self.content)
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": text}


Block = Annotated[
    Readable | ThinkingBlock | RedactedThinking | ToolUse | ToolResult | ToolChange,
    Field(discriminator="type"),
]


class AnthropicMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], BeforeValidator(_as_blocks)]

    def as_chat(self) -> Iterator[Json]:
        """Yield the message as chat messages, among which each tool result is a message of its own."""
        texts, thoughts, calls = [], [], []
        for block in self.content:
            if isinstance(block, Readable):
                texts.append(block.text)
            elif isinstance(block, ThinkingBlock):
                thoughts.append(block.thinking)
            elif isinstance(block, ToolUse):
                calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
            elif isinstance(block, ToolResult):
                yield block.as_chat()
        if texts or thoughts or calls or not self.content:
            parts = {"content": joined(texts), "reasoning_content": joined(thoughts), "tool_calls": calls}
            yield {"role": self.role, **parts}


class AnthropicToolChoice(Section):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> Json | str:
        if self.type == "tool":
            return {"type": "function", "name": self.name}
        return "required" if self.type == "any" else self.type


class Thinking(Section):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    # The thinking budget is ignored. For Anthropic too it is only a target, and `max_tokens` is the limit.
    budget_tokens: Ignored = None
    display: Ignored = None
    block_binding: Ignored = None


class OutputFormat(Section):
    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")


class OutputConfig(Section):
    effort: Name | None = None
    format: OutputFormat | None = None
    task_budget: Ignored = None


class CountBody(Section):
    model: Name
    messages: Annotated[list[AnthropicMessage], Field(min_length=1)]
    system: TextBlocks = Field(default_factory=list)
    tools: list[OwnTool] = Field(default_factory=list)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    # `output_format` is Anthropic's older name for `output_config.format`.
    output_format: OutputFormat | None = None
    cache_control: Ignored = None
    # `context_management` lets a hosted service shorten the history. Arbor keeps the history whole.
    context_management: Ignored = None
    mcp_servers: Ignored = None
    speed: Ignored = None

    def as_chat(self) -> ChatBody:
        return ChatBody.parse(self.chat_fields())

    def _offered_tools(self) -> list[AnthropicTool]:
        """The request's tools, after the additions and removals in its messages."""
        tools, removed = {tool.name: tool for tool in self.tools if tool}, dict[str | None, bool]()
        for block in (block for message in self.messages for block in message.content):
            if isinstance(block, ToolChange):
                if defined := block.tool.definition:
                    tools[defined.name] = defined
                removed[defined.name if defined else block.tool.name] = block.type == "tool_removal"
        return [tool for name, tool in tools.items() if not removed.get(name)]

    def chat_fields(self) -> Json:
        instructions = joined(_BILLING_LINE.sub("", block.text) for block in self.system)
        system = [{"role": "system", "content": instructions}] if instructions else []
        schema = self.output_config.format or self.output_format
        return {
            "model": self.model,
            "messages": [*system, *(each for message in self.messages for each in message.as_chat())],
            "continue_final_message": self.messages[-1].role == "assistant",
            "tools": [tool.as_chat() for tool in self._offered_tools()],
            "tool_choice": self.tool_choice.as_chat(),
            "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            "reasoning_effort": self.output_config.effort,
            "chat_template_kwargs": {"enable_thinking": self.thinking.type != "disabled"},
            "response_format": schema
            and {"type": "json_schema", "json_schema": {"schema": schema.definition}},
        }


class MessagesBody(CountBody):
    max_tokens: PositiveInt
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    stop_sequences: Stops = Field(default_factory=list)
    stream: bool = False
    metadata: Ignored = None
    service_tier: Ignored = None
    inference_geo: Ignored = None
    container: Ignored = None
    diagnostics: Ignored = None
    billing_policy: Ignored = None
    fallbacks: Ignored = None
    fallback_credit_token: Ignored = None
    resumption: Ignored = None
    server_timeout_minutes: Ignored = None
    user_profile_id: Ignored = None
    workspace_id: Ignored = None

    def chat_fields(self) -> Json:
        sampling = self.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"})
        return super().chat_fields() | sampling | {"stop": self.stop_sequences}
