"""Sampling a data set's row from a run, with its completions in the form that TRL gives reward functions."""

from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import Request, Response

from arbor.api.openai.chat import ChatBody, ChatWriter
from arbor.api.openai.delivery import Json, deliver
from arbor.api.openai.requests import ArborHeaders
from arbor.api.services import Server
from arbor.errors import InvalidInput
from arbor.protocol.gathering import in_thread_unless
from arbor.sampling.requests import ChoiceDelta


class RowBody(ChatBody):
    # Whether the row's prompt is plain text. That text is then sent as the user's only message.
    is_text: bool = False


async def row_completions(
    body: RowBody, server: Server, headers: ArborHeaders, connection: Request
) -> Response:
    request = await in_thread_unless(headers.is_brief, lambda: body.sample_request(headers))
    if not request.episode:  # Only a measurement names an episode here, so this row is for training.
        request = replace(request, may_span_versions=True)
    if body.is_text:
        model = (await server.model_names.of_request(request)).model
        text = body.messages[-1].content
        if await in_thread_unless(
            request.is_brief and model.renders_briefly, lambda: model.chat.is_whole_prompt(text)
        ):
            if body.tools or not request.rules.allows_free_text:
                raise InvalidInput(
                    "a text that is continued as it is takes neither tools nor a response_format"
                )
            request = replace(request, prompts=[text])
    return await deliver(connection, server.sampler, request, partial(_RowWriter, body=body), stream=False)


class _RowWriter(ChatWriter):
    def __init__(self, response_id: str, body: RowBody) -> None:
        super().__init__(response_id, body)
        self._is_text, self._has_tools = body.is_text, bool(body.tools)

    def choice(self, delta: ChoiceDelta, streamed: bool, last: bool) -> Json:
        tokens = delta.generation.tokens
        return {"index": delta.index, "completion": self._completion(delta), "token_ids": tokens}

    def _completion(self, delta: ChoiceDelta) -> Any:
        """The completion as TRL gives it to rewards: parsed only with tools or a response schema."""
        tokenizer = delta.chat.tokenizer
        is_parsed = self._has_tools or any(
            getattr(tokenizer, name, None) for name in ("response_template", "response_schema")
        )
        if is_parsed and not self._is_text:
            return [delta.message]
        text = tokenizer.decode(delta.generation.tokens, skip_special_tokens=True)
        return text if self._is_text else [{"role": "assistant", "content": text}]
