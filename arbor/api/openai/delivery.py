"""Sending a sampler's answer, whole or as server-sent events."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Iterable, Iterator
from functools import partial
from typing import Any

import msgspec
from fastapi import Request, Response as HttpResponse
from starlette.types import Receive, Scope, Send

from arbor.errors import ArborError, ClientGone
from arbor.protocol.disconnects import while_connected
from arbor.protocol.gathering import in_thread_unless
from arbor.sampling.choices import Listener
from arbor.sampling.requests import ChoiceDelta, Response, SampleRequest, are_brief
from arbor.sampling.sampler import Sampler

Json = dict[str, Any]


class Writer(ABC):
    """Turns the sampler's answer into one API's format, as a whole response or as a stream's events."""

    last_line = "data: [DONE]\n\n"

    @abstractmethod
    def whole(self, response: Response) -> Json: ...

    @abstractmethod
    def delta(self, delta: ChoiceDelta) -> Iterator[Json]: ...

    @abstractmethod
    def end(self, response: Response) -> Iterator[Json]:
        """The events that finish a stream, after the last call of the method `delta`."""

    def failure(self, error: ArborError) -> Json:
        """The event that ends a stream when sampling fails."""
        problem = {"message": str(error), "code": error.code, "param": None}
        return {"type": "error", **problem, "error": problem | {"type": "server_error"}}


async def deliver(
    connection: Request,
    sampler: Sampler,
    request: SampleRequest,
    writer_for: Callable[[str], Writer],
    stream: bool,
) -> HttpResponse:
    """Sample the request and send the answer. `writer_for` makes the `Writer` from the response's id."""
    request = await sampler.as_repeat(request)
    writer = writer_for(request.id)
    if not stream:
        response = await while_connected(connection, sampler.sample(request))
        content = await in_thread_unless(
            response.is_brief, lambda: msgspec.json.encode(writer.whole(response))
        )
        return HttpResponse(content, media_type="application/json")
    return _EventStream(partial(sampler.sample, request), writer)


class _EventStream(HttpResponse):
    """Samples while it is sent. It starts with the first delta, so an earlier error has its own status."""

    media_type = "text/event-stream"

    def __init__(self, sample: Callable[[Listener], Coroutine[Any, Any, Response]], writer: Writer) -> None:
        self._sample, self._writer, self._has_started = sample, writer, False
        self.status_code, self.background = 200, None
        self.init_headers()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await while_connected(Request(scope, receive), self._send_events(send))
        except ClientGone:
            if not self._has_started:
                raise

    async def _send_events(self, send: Send) -> None:
        # The queue is unbounded, so that a slow client cannot stall sampling, and with it a weight update.
        deltas: asyncio.Queue[ChoiceDelta | None] = asyncio.Queue()
        sampling = asyncio.create_task(self._sample(deltas.put_nowait))
        sampling.add_done_callback(lambda _: deltas.put_nowait(None))
        try:
            while True:
                arrived = [await deltas.get(), *(deltas.get_nowait() for _ in range(deltas.qsize()))]
                if new := list(filter(None, arrived)):
                    await self._send(send, await self._text_of(new), more=True)
                if arrived[-1] is None:
                    break
            response = sampling.result()
            ending = await in_thread_unless(response.is_brief, lambda: _encode(self._writer.end(response)))
            await self._send(send, ending + self._writer.last_line, more=False)
        except ArborError as error:
            if not self._has_started:
                raise
            await self._send(send, _encode([self._writer.failure(error)]), more=False)
        finally:
            sampling.cancel()

    async def _text_of(self, deltas: list[ChoiceDelta]) -> str:
        events = (event for delta in deltas for event in self._writer.delta(delta))
        return await in_thread_unless(are_brief(deltas), lambda: _encode(events))

    async def _send(self, send: Send, text: str, more: bool) -> None:
        if not self._has_started:
            self._has_started = True
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        await send({"type": "http.response.body", "body": text.encode(), "more_body": more})


def _encode(events: Iterable[Json]) -> str:
    return "".join(
        (f"event: {event['type']}\n" if "type" in event else "") + f"data: {json.dumps(event)}\n\n"
        for event in events
    )


def token_logprobs(delta: ChoiceDelta) -> list[Json]:
    def entry(logprob: float, token: int) -> Json:
        data = delta.chat.vocabulary.bytes_of(token)
        return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

    generation, span = delta.generation, delta.span
    scored = zip(
        generation.logprobs[span], generation.tokens[span], generation.top_logprobs[span], strict=True
    )
    return [
        entry(logprob, token) | {"top_logprobs": [entry(*other[:2]) for other in top]}
        for logprob, token, top in scored
    ]
