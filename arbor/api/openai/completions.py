"""POST /v1/completions: text or token ids in, with no chat template."""

from collections import Counter
from functools import partial
from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import BeforeValidator, Field, PositiveInt, StrictInt

from arbor.api.messages import Text
from arbor.api.openai.choices import ChoicesWriter
from arbor.api.openai.delivery import Json, deliver, token_logprobs
from arbor.api.openai.requests import ArborHeaders, Count, Off, SamplingBody, TopLogprobs
from arbor.api.services import Server
from arbor.errors import InvalidInput
from arbor.protocol.gathering import in_thread_unless
from arbor.sampling.requests import ChoiceDelta


def _as_list_of_prompts(prompt: Any) -> Any:
    several = isinstance(prompt, list) and not any(isinstance(part, int) for part in prompt)
    return prompt if several else [prompt]


class CompletionBody(SamplingBody):
    prompt: Annotated[list[Text | list[StrictInt]], Field(min_length=1), BeforeValidator(_as_list_of_prompts)]
    n: Count = 1
    max_tokens: PositiveInt = 16
    logprobs: TopLogprobs | None = None
    echo: bool = False
    return_token_ids: bool = False
    suffix: Off = False
    best_of: Annotated[int, Field(ge=1, le=1)] = 1


async def completions(
    body: CompletionBody, server: Server, headers: ArborHeaders, connection: Request
) -> Response:
    if body.echo and body.logprobs is not None:
        raise InvalidInput("echo cannot be combined with logprobs: the prompt's are not computed here")
    request = await in_thread_unless(
        headers.is_brief,
        lambda: body.request(
            "cmpl-", headers, [*body.prompt], body.logprobs or 0, n=body.n, max_tokens=body.max_tokens
        ),
    )
    return await deliver(connection, server.sampler, request, partial(_TextWriter, body=body), body.stream)


class _TextWriter(ChoicesWriter):
    whole_object = chunk_object = "text_completion"

    def __init__(self, response_id: str, body: CompletionBody) -> None:
        super().__init__(response_id, body, body.return_token_ids)
        self._body = body
        self._characters: Counter[int] = Counter()

    def choice(self, delta: ChoiceDelta, streamed: bool, last: bool) -> Json:
        return self._prompt_ids(delta) | {
            "index": delta.index,
            "text": self._echo(delta) + delta.reply.content,
            "finish_reason": delta.generation.finish_reason if last else None,
            "logprobs": None if self._body.logprobs is None else self._logprobs(delta),
        }

    def _echo(self, delta: ChoiceDelta) -> str:
        if not self._body.echo or delta.span.start:
            return ""
        prompt = self._body.prompt[delta.index // self._body.n]
        return prompt if isinstance(prompt, str) else str(delta.chat.tokenizer.decode(prompt))

    def _logprobs(self, delta: ChoiceDelta) -> Json:
        entries = token_logprobs(delta)
        offsets = []
        for entry in entries:
            offsets.append(self._characters[delta.index])
            self._characters[delta.index] += len(entry["token"])
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries
            ],
            "text_offset": offsets,
        }
