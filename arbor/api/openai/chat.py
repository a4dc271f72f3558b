"""OpenAI's POST /v1/chat/completions: validating the request, and formatting the reply or its stream."""

import json
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

from fastapi import Request, Response
from pydantic import Field, PositiveInt

from arbor.api.messages import Messages, Name
from arbor.api.openai.choices import ChoicesWriter
from arbor.api.openai.delivery import Json, deliver, token_logprobs
from arbor.api.openai.requests import ArborHeaders, ConversationBody, Count, Headers, Ignored
from arbor.api.openai.tools import Function, JsonSchema, none_if_hosted, reply_rules, response_schema
from arbor.api.services import Server
from arbor.chat.conversation import Conversation
from arbor.config.section import Section
from arbor.errors import InvalidInput
from arbor.protocol.gathering import in_thread_unless
from arbor.sampling.requests import ChoiceDelta, SampleRequest


class ChatTool(Section):
    type: Literal["function"]
    function: Function
    cache_control: Ignored = None


class ResponseFormat(Section):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None


class ChatBody(ConversationBody):
    messages: Messages
    n: Count = 1
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    tools: list[Annotated[ChatTool | None, none_if_hosted("function")]] = Field(default_factory=list)
    response_format: ResponseFormat = ResponseFormat()
    reasoning_effort: Name | None = None
    verbosity: Name | None = None
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    return_token_ids: bool = False
    prediction: Ignored = None

    def _is_prefilled(self) -> bool:
        last = self.messages[-1]
        prefilled = self.continue_final_message or bool(last.prefix)
        if prefilled and (last.role != "assistant" or last.tool_calls):
            raise InvalidInput("continue_final_message: the last message must be the assistant's text")
        if self.add_generation_prompt is prefilled:
            raise InvalidInput("add_generation_prompt must be the opposite of continue_final_message")
        return prefilled

    def sample_request(
        self, headers: Headers, id_prefix: str = "chatcmpl-", call_prefix: str = "call"
    ) -> SampleRequest:
        functions = [tool.function for tool in self.tools if tool]
        schema = response_schema(self.response_format.type, self.response_format.json_schema)
        conversation = Conversation(
            [message.plain() for message in self.messages],
            [function.tool() for function in functions],
            self.template_options(self.reasoning_effort, self.verbosity),
            self._is_prefilled(),
        )
        return self.request(
            id_prefix,
            headers,
            [conversation],
            self.top_logprobs,
            reply_rules(functions, self.tool_choice, self.parallel_tool_calls, schema),
            n=self.n,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            call_prefix=call_prefix,
        )


async def chat_completions(
    body: ChatBody, server: Server, headers: ArborHeaders, connection: Request
) -> Response:
    request = await in_thread_unless(headers.is_brief, lambda: body.sample_request(headers))
    if not headers.only_model and (run_id := server.arbor_ai.run_sampled_as(body.model, request.user)):
        request = replace(request, model=run_id)
    return await deliver(connection, server.sampler, request, partial(ChatWriter, body=body), body.stream)


class ChatWriter(ChoicesWriter):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, response_id: str, body: ChatBody) -> None:
        super().__init__(response_id, body, body.return_token_ids)
        self._body = body

    def opening(self) -> list[Json]:
        """Each choice's empty first chunk. OpenAI's SDK needs these in order, and doubles their logprobs."""
        delta = {"role": "assistant", "content": ""}
        return [{"index": index, "delta": delta, "finish_reason": None} for index in range(self._body.n)]

    def _envelope(self, kind: str, delta: ChoiceDelta, choices: list[Json]) -> Json:
        return super()._envelope(kind, delta, choices) | (self._prompt_ids(delta) if choices else {})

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
                    "id": delta.call_ids[index],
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
