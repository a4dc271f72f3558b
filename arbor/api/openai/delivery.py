"""Sending a sampler's answer, whole or as server-sent events."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from typing import Any

import msgspec
from fastapi import Request, Response as HttpResponse
from fastapi.responses import StreamingResponse

from arbor.errors import ArborError
from arbor.protocol.disconnects import while_connected
from arbor.sampling.requests import ChoiceDelta, Response, SampleRequest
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
        content = await asyncio.to_thread(lambda: msgspec.json.encode(writer.whole(response)))
        return HttpResponse(content, media_type="application/json")

    # The queue is unbounded, so a slow client cannot stall sampling, which a weight update would wait for.
    deltas: asyncio.Queue[ChoiceDelta | None] = asyncio.Queue()
    sampling = asyncio.create_task(sampler.sample(request, deltas.put_nowait))
    sampling.add_done_callback(lambda _: deltas.put_nowait(None))
    try:
        # The stream starts only with the first delta, so that an earlier error gets its own HTTP status.
        first = await while_connected(connection, deltas.get())
        if first is None:
            sampling.result()
    except BaseException:
        sampling.cancel()
        raise

    async def events() -> AsyncIterator[str]:
        arrived = [first]
        try:
            while True:
                arrived += [deltas.get_nowait() for _ in range(deltas.qsize())]
                written = (event for delta in arrived if delta for event in writer.delta(delta))
                if text := await asyncio.to_thread(_encode, written):
                    yield text
                if arrived[-1] is None:
                    break
                arrived = [await deltas.get()]
            yield await asyncio.to_thread(_encode, writer.end(sampling.result())) + writer.last_line
        except ArborError as error:
            yield _encode([writer.failure(error)])
        finally:
            sampling.cancel()

    return StreamingResponse(events(), media_type="text/event-stream")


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
