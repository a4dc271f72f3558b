"""The parts of a response that chat completions and plain completions share."""

import time
from abc import abstractmethod
from collections.abc import Iterator

from arbor.api.openai.delivery import Json, Writer
from arbor.api.openai.requests import SamplingBody
from arbor.sampling.requests import ChoiceDelta, Response


class ChoicesWriter(Writer):
    whole_object: str
    chunk_object: str

    def __init__(self, response_id: str, body: SamplingBody, return_token_ids: bool) -> None:
        self._head = {"id": response_id, "created": int(time.time()), "model": body.model}
        self._include_usage = body.stream_options.include_usage
        self._return_token_ids = return_token_ids
        self._opened = False

    @abstractmethod
    def choice(self, delta: ChoiceDelta, streamed: bool, last: bool) -> Json: ...

    def whole(self, response: Response) -> Json:
        choices = [self._choice(delta, streamed=False, last=True) for delta in response.choices]
        return self._envelope(self.whole_object, response.choices[0], choices) | {"usage": _usage(response)}

    def opening(self) -> list[Json]:
        """The choices to send, each in a chunk of its own, before a stream's first text."""
        return []

    def delta(self, delta: ChoiceDelta, last: bool = False) -> Iterator[Json]:
        opening = [] if self._opened else self.opening()
        self._opened = True
        for choice in [*opening, self._choice(delta, streamed=True, last=last)]:
            yield self._envelope(self.chunk_object, delta, [choice])

    def end(self, response: Response) -> Iterator[Json]:
        for delta in response.last_deltas:
            yield from self.delta(delta, last=True)
        if self._include_usage:
            yield self._envelope(self.chunk_object, response.choices[0], []) | {"usage": _usage(response)}

    def _choice(self, delta: ChoiceDelta, streamed: bool, last: bool) -> Json:
        tokens = {"token_ids": delta.generation.tokens[delta.span]} if self._return_token_ids else {}
        return self.choice(delta, streamed, last) | tokens

    def _envelope(self, kind: str, delta: ChoiceDelta, choices: list[Json]) -> Json:
        return self._head | {"object": kind, **delta.version.fields, "choices": choices}

    def _prompt_ids(self, delta: ChoiceDelta) -> Json:
        """`prompt_token_ids`, if the request asked for ids. As in vLLM, a stream has it only once."""
        wanted = self._return_token_ids and delta.span.start == 0
        return {"prompt_token_ids": delta.generation.prompt} if wanted else {}


def _usage(response: Response) -> Json:
    return {
        "prompt_tokens": response.prompt_tokens,
        "completion_tokens": response.completion_tokens,
        "total_tokens": response.prompt_tokens + response.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": response.cached_tokens},
    }
