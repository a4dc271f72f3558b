"""OpenAI's POST /v1/responses, whose input may refer to earlier responses instead of repeating them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Annotated, Any, Literal

from fastapi import Request, Response
from pydantic import BeforeValidator, Field, PositiveInt

from arbor.algorithms.rollouts import Exchange
from arbor.api.messages import ChatMessage, Name, Text
from arbor.api.openai.delivery import deliver
from arbor.api.openai.requests import ArborHeaders, ConversationBody, Headers, Ignored, Off
from arbor.api.openai.response_events import ResponseWriter
from arbor.api.openai.response_items import (
    RESPONSE_PREFIX,
    AdditionalTools,
    InputItem,
    ItemReference,
    history_in,
    messages_of,
)
from arbor.api.openai.response_tools import DeclaredTool, ResponseTool, by_function_name
from arbor.api.openai.tools import JsonSchema, reply_rules, response_schema
from arbor.api.services import Server
from arbor.chat.conversation import Conversation
from arbor.config.section import Section
from arbor.errors import InvalidInput
from arbor.protocol.gathering import in_thread_unless
from arbor.sampling.requests import SampleRequest

_LOGPROBS = "message.output_text.logprobs"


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
    context: Ignored = None
    mode: Ignored = None
    experimental: Ignored = None


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponseBody(ConversationBody):
    input: Annotated[list[InputItem], BeforeValidator(_as_items)] = Field(default_factory=list)
    previous_response_id: Text | None = None
    instructions: Text | None = None
    max_output_tokens: PositiveInt | None = None
    tools: list[ResponseTool] = Field(default_factory=list)
    text: TextOptions = TextOptions()
    reasoning: Reasoning = Reasoning()
    # Of the extras that a client can ask to include, only logprobs exist here. The others are ignored.
    include: list[Name] = Field(default_factory=list)
    # Whatever `truncation` says, a prompt that is too long is refused and never cut.
    truncation: Literal["disabled", "auto"] = "disabled"
    # `max_tool_calls` and the fields after it are labels, or settings of what only OpenAI runs.
    max_tool_calls: Ignored = None
    client_metadata: Ignored = None
    context_management: Ignored = None
    storage_routing: Ignored = None
    access_programs: Ignored = None
    image: Ignored = None
    background: Off = False

    @cached_property
    def declared_tools(self) -> dict[str, DeclaredTool]:
        added = (tool for item in self.input if isinstance(item, AdditionalTools) for tool in item.tools)
        return by_function_name([*self.tools, *added])

    def earlier_responses(self) -> set[str]:
        """The ids of the responses that the request refers to."""
        referenced = {item.response_id for item in self.input if isinstance(item, ItemReference)}
        return referenced | ({self.previous_response_id} if self.previous_response_id else set())

    def sample_request(self, headers: Headers, stored: Mapping[str, Exchange]) -> SampleRequest:
        messages = history_in(stored[self.previous_response_id]) if self.previous_response_id else []
        if not (messages := messages + messages_of(self.input, stored)):
            raise InvalidInput("input: there must be at least one message")
        instructions = [ChatMessage(role="system", content=self.instructions)] if self.instructions else []
        functions = [tool.as_function() for tool in self.declared_tools.values()]
        conversation = Conversation(
            [message.plain() for message in instructions + messages],
            [function.tool() for function in functions],
            self.template_options(self.reasoning.effort, self.text.verbosity),
            has_instructions=bool(instructions),
        )
        schema = response_schema(self.text.format.type, self.text.format)
        return self.request(
            RESPONSE_PREFIX,
            headers,
            [conversation],
            self.top_logprobs,
            reply_rules(functions, self.tool_choice, self.parallel_tool_calls, schema),
            max_tokens=self.max_output_tokens,
            may_be_referred_to=self.store is not False,
        )

    def echoed(self) -> dict[str, Any]:
        """The fields that a response repeats."""
        fields = {"model", "instructions", "max_output_tokens", "temperature", "top_p", "metadata"}
        fields |= {"tool_choice", "parallel_tool_calls", "previous_response_id"}
        return self.model_dump(include=fields) | {"tools": [tool.model_dump() for tool in self.tools if tool]}


async def responses(
    body: ResponseBody, server: Server, headers: ArborHeaders, connection: Request
) -> Response:
    stored = await server.model_names.exchanges(body.earlier_responses(), body.target(headers), headers.user)
    if stored:
        headers = replace(headers, is_brief=False)
    request = await in_thread_unless(headers.is_brief, lambda: body.sample_request(headers, stored))
    wants_logprobs = _LOGPROBS in body.include or body.top_logprobs > 0
    writer = partial(
        ResponseWriter, echoed=body.echoed(), tools=body.declared_tools, wants_logprobs=wants_logprobs
    )
    return await deliver(connection, server.sampler, request, writer, body.stream)
