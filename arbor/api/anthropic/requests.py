"""Validating a request to Anthropic's /v1/messages, and translating it into a chat completion request."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt

from arbor.api.messages import Content, JsonObject, Name, Text
from arbor.api.openai.chat import ChatBody
from arbor.api.openai.delivery import Json
from arbor.api.openai.requests import Ignored, Off, Stops
from arbor.config.section import Section


# Content blocks ignore unknown keys, because clients echo whole replies, with `citations` and the like.
class TextBlock(BaseModel):
    type: Literal["text"]
    text: Text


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
    content: Content = ""
    is_error: bool | None = None


Block = Annotated[TextBlock | ThinkingBlock | ToolUse | ToolResult, Field(discriminator="type")]


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class AnthropicMessage(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[Block], BeforeValidator(_as_blocks)]

    def as_chat(self) -> Iterator[Json]:
        """Yield the message as chat messages, among which each tool result is a message of its own."""
        texts, thoughts, calls, results = [], [], [], []
        for block in self.content:
            match block:
                case TextBlock():
                    texts.append(block.text)
                case ThinkingBlock():
                    thoughts.append(block.thinking)
                case ToolUse():
                    calls.append({"id": block.id, "function": {"name": block.name, "arguments": block.input}})
                case ToolResult():
                    # Chat templates have no flag for a failed tool, so the result's text says that it failed.
                    content = f"Error: {block.content}" if block.is_error else block.content
                    results.append({"role": "tool", "tool_call_id": block.tool_use_id, "content": content})
        yield from results
        if texts or thoughts or calls or not results:
            parts = {"content": "".join(texts), "reasoning_content": "".join(thoughts), "tool_calls": calls}
            yield {"role": self.role, **parts}


class AnthropicTool(Section):
    # Only custom tools are accepted, since every other type is a tool that Anthropic runs itself.
    type: Literal["custom"] = "custom"
    name: Name
    description: Text | None = None
    input_schema: JsonObject
    strict: bool | None = None
    defer_loading: Off = False
    cache_control: Ignored = None
    eager_input_streaming: Ignored = None

    def as_chat(self) -> Json:
        function = self.model_dump(include={"name", "description", "strict"})
        return {"type": "function", "function": function | {"parameters": self.input_schema}}


class AnthropicToolChoice(Section):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    def as_chat(self) -> Json | str:
        if self.type == "tool":
            return {"type": "function", "name": self.name}
        return "required" if self.type == "any" else self.type


class Thinking(Section):
    type: Literal["enabled", "adaptive", "disabled"] = "disabled"
    # The thinking budget is ignored. For Anthropic too it is only a target, and `max_tokens` is the limit.
    budget_tokens: Ignored = None
    display: Ignored = None


class OutputFormat(Section):
    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")


class OutputConfig(Section):
    effort: Name | None = None
    format: OutputFormat | None = None


class CountBody(Section):
    model: Name
    messages: Annotated[list[AnthropicMessage], Field(min_length=1)]
    system: Content = ""
    tools: list[AnthropicTool] = Field(default_factory=list)
    tool_choice: AnthropicToolChoice = AnthropicToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    # `output_format` is Anthropic's older name for `output_config.format`.
    output_format: OutputFormat | None = None
    cache_control: Ignored = None
    # `context_management` lets a hosted service shorten the history. Arbor keeps the history whole.
    context_management: Ignored = None

    def as_chat(self) -> ChatBody:
        return ChatBody.parse(self._chat_fields())

    def _chat_fields(self) -> Json:
        system = [{"role": "system", "content": self.system}] if self.system else []
        schema = self.output_config.format or self.output_format
        return {
            "model": self.model,
            "messages": [*system, *(each for message in self.messages for each in message.as_chat())],
            "continue_final_message": self.messages[-1].role == "assistant",
            "tools": [tool.as_chat() for tool in self.tools],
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
    speed: Ignored = None
    user_profile_id: Ignored = None
    workspace_id: Ignored = None

    def _chat_fields(self) -> Json:
        sampling = self.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"})
        return super()._chat_fields() | sampling | {"stop": self.stop_sequences}
