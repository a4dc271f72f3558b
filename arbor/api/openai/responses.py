"""POST /v1/responses. Nothing is kept between calls: each carries its whole conversation."""

import asyncio
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, BeforeValidator, Field, PositiveInt

from arbor.api.messages import ChatMessage, Content, FunctionCall, MessageToolCall, Name, Text
from arbor.api.openai.delivery import deliver
from arbor.api.openai.requests import ArborHeaders, ConversationBody, Headers, Ignored, Off
from arbor.api.openai.response_events import ResponseWriter
from arbor.api.openai.tools import Function, JsonSchema, reply_rules, response_schema
from arbor.api.parsing import LargeBodyRoute
from arbor.api.services import Server
from arbor.chat.conversation import Conversation
from arbor.config.section import Section
from arbor.sampling.requests import SampleRequest

router = APIRouter(route_class=LargeBodyRoute)

_LOGPROBS = "message.output_text.logprobs"


class MessageItem(BaseModel):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(BaseModel):
    type: Literal["reasoning"]
    content: Content = ""
    summary: Content = Field(default="", exclude=True)


class CallItem(FunctionCall):
    type: Literal["function_call"]
    call_id: Text


class CallOutputItem(BaseModel):
    type: Literal["function_call_output"]
    call_id: Text
    output: Content


InputItem = Annotated[
    MessageItem | ReasoningItem | CallItem | CallOutputItem,
    Field(discriminator="type"),
    BeforeValidator(lambda item: {"type": "message"} | item if isinstance(item, dict) else item),
]


class FunctionTool(Function):
    type: Literal["function"]
    defer_loading: Off = False
    output_schema: Ignored = None


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"


class TextOptions(Section):
    format: TextFormat = TextFormat()
    verbosity: Name | None = None


class Reasoning(Section):
    effort: Name | None = None
    # The options for a summary are ignored, because the whole reasoning is returned instead.
    summary: Ignored = None
    generate_summary: Ignored = None


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponseBody(ConversationBody):
    input: Annotated[list[InputItem], Field(min_length=1), BeforeValidator(_as_items)]
    instructions: Text | None = None
    max_output_tokens: PositiveInt | None = None
    tools: list[FunctionTool] = Field(default_factory=list)
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    # Of the extras that a client can ask to include, only logprobs exist here. The others are ignored.
    include: list[Name] = Field(default_factory=list)
    # Whatever `truncation` says, a prompt that is too long is refused and never cut.
    truncation: Literal["disabled", "auto"] = "disabled"
    # `max_tool_calls` limits only the tools that OpenAI runs itself, and Arbor has no such tools.
    max_tool_calls: Ignored = None
    previous_response_id: Off = False
    background: Off = False

    def messages(self) -> list[ChatMessage]:
        """The input as chat messages. Consecutive items of the assistant's become one message."""
        messages = [ChatMessage(role="system", content=self.instructions)] if self.instructions else []

        def assistant() -> ChatMessage:
            if not messages or messages[-1].role != "assistant":
                messages.append(ChatMessage(role="assistant"))
            return messages[-1]

        for item in self.input:
            match item:
                case MessageItem(role="assistant"):
                    assistant().content += item.content
                case MessageItem():
                    messages.append(ChatMessage(role=item.role, content=item.content))
                case ReasoningItem():
                    assistant().reasoning_content += item.content or item.summary
                case CallItem():
                    call = MessageToolCall(id=item.call_id, function=item)
                    assistant().tool_calls = [*(assistant().tool_calls or []), call]
                case CallOutputItem():
                    messages.append(ChatMessage(role="tool", content=item.output, tool_call_id=item.call_id))
        return messages

    def sample_request(self, headers: Headers) -> SampleRequest:
        conversation = Conversation(
            [message.plain() for message in self.messages()],
            [tool.tool() for tool in self.tools],
            self.template_options(self.reasoning.effort, self.text.verbosity),
        )
        schema = response_schema(self.text.format.type, self.text.format)
        return self.request(
            "resp_",
            headers,
            [conversation],
            self.top_logprobs,
            reply_rules([*self.tools], self.tool_choice, self.parallel_tool_calls, schema),
            max_tokens=self.max_output_tokens,
        )


@router.post("/responses")
async def responses(
    body: ResponseBody, server: Server, headers: ArborHeaders, connection: Request
) -> Response:
    request = await asyncio.to_thread(body.sample_request, headers)
    echoed = {"model", "instructions", "max_output_tokens", "temperature", "top_p", "metadata"}
    echoed |= {"tools", "tool_choice", "parallel_tool_calls"}
    wants_logprobs = _LOGPROBS in body.include or body.top_logprobs > 0
    writer = partial(ResponseWriter, echoed=body.model_dump(include=echoed), wants_logprobs=wants_logprobs)
    return await deliver(connection, server.sampler, request, writer, body.stream)
