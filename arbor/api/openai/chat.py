"""POST /v1/chat/completions."""

import asyncio
import json
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field, PositiveInt

from arbor.api.messages import Messages, Name
from arbor.api.openai.choices import ChoicesWriter
from arbor.api.openai.delivery import Json, deliver, part_id, token_logprobs
from arbor.api.openai.requests import (
    ArborHeaders,
    ConversationBody,
    Count,
    Function,
    Headers,
    JsonSchema,
    schema_text,
)
from arbor.api.parsing import LargeBodyRoute
from arbor.api.services import Server
from arbor.config.section import Section
from arbor.sampling.models.chat import Conversation
from arbor.sampling.requests import ChoiceDelta, SampleRequest

router = APIRouter(route_class=LargeBodyRoute)


class ChatTool(Section):
    type: Literal["function"]
    function: Function


class ResponseFormat(Section):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class ChatBody(ConversationBody):
    messages: Messages
    n: Count = 1
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    tools: list[ChatTool] = Field(default_factory=list)
    response_format: ResponseFormat = ResponseFormat()
    reasoning_effort: Name | None = None

    def sample_request(self, headers: Headers) -> SampleRequest:
        conversation = Conversation(
            [message.plain() for message in self.messages],
            [tool.function.tool() for tool in self.tools],
            self.template_options(self.reasoning_effort),
        )
        return self.request(
            "chatcmpl-",
            headers,
            [conversation],
            self.top_logprobs,
            schema_text(self.response_format.type, self.response_format.json_schema),
            n=self.n,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            max_tool_calls=self.max_tool_calls() if self.tools else 0,
        )


@router.post("/chat/completions")
async def chat_completions(
    body: ChatBody, server: Server, headers: ArborHeaders, connection: Request
) -> Response:
    request = await asyncio.to_thread(body.sample_request, headers)
    return await deliver(connection, server.sampler, request, _ChatWriter(request.id, body), body.stream)


class _ChatWriter(ChoicesWriter):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, response_id: str, body: ChatBody) -> None:
        super().__init__(response_id, body)
        self._id, self._body = response_id, body

    def opening(self) -> list[Json]:
        """The SDK's stream helper needs choices to open in order, and counts their first logprobs twice."""
        delta = {"role": "assistant", "content": ""}
        return [{"index": index, "delta": delta, "finish_reason": None} for index in range(self._body.n)]

    def choice(self, delta: ChoiceDelta, streamed: bool, last: bool) -> Json:
        reply = delta.reply
        message: Json = {"content": reply.content or (None if reply.tool_calls else "")}
        if not streamed:
            message["role"] = "assistant"
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message["tool_calls"] = [
                {
                    **({"index": index} if streamed else {}),
                    "id": part_id("call", self._id, delta.index, index),
                    "type": "function",
                    "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
                }
                for index, call in enumerate(reply.tool_calls)
            ]
        finish_reason = delta.generation.finish_reason if last else None
        wants_logprobs = self._body.logprobs or self._body.top_logprobs
        return {
            "index": delta.index,
            "delta" if streamed else "message": message,
            "finish_reason": "tool_calls" if reply.tool_calls and finish_reason == "stop" else finish_reason,
            "logprobs": {"content": token_logprobs(delta)} if wants_logprobs else None,
        }
