"""The worker's HTTP routes, which follow SGLang's and hand their work to the scheduler.

They use Starlette alone: FastAPI's work for each request would hold the lock that decoding needs.
"""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from arbor.errors import ArborError, ClientGone, describe_problems
from arbor.protocol.disconnects import while_connected
from arbor.worker.scheduler import FutureReply, Scheduler
from arbor.worker.sequence import GenerateRequest

Body = TypeVar("Body", bound=BaseModel)


class _Nothing(BaseModel):
    pass


class _Adapter(BaseModel):
    lora_name: str


class _NewAdapter(_Adapter):
    lora_path: Path


class _Weights(BaseModel):
    model_path: Path
    weight_version: str | None = None


class _Pause(BaseModel):
    mode: Literal["retract"]


def create_app(scheduler: Scheduler, key: str) -> Starlette:
    def route(method: str, path: str, answer: Callable[[Request], Awaitable[Response]]) -> Route:
        async def guarded(request: Request) -> Response:
            given = request.headers.get("authorization", "")
            if not secrets.compare_digest(given.encode(), f"Bearer {key}".encode()):
                return Response(status_code=401)
            try:
                return await answer(request)
            except ClientDisconnect:
                return Response(status_code=ClientGone.status)
            except ValidationError as error:
                return JSONResponse({"success": False, "message": describe_problems(error.errors())}, 400)
            except ArborError as error:
                return JSONResponse({"success": False, "message": str(error)}, error.status)

        return Route(path, guarded, methods=[method])

    def fact(path: str, read: Callable[[], dict[str, Any]]) -> Route:
        async def answer(_: Request) -> Response:
            return JSONResponse(read())

        return route("GET", path, answer)

    def command(path: str, kind: type[Body], submit: Callable[[Body], FutureReply]) -> Route:
        async def answer(request: Request) -> Response:
            reply = submit(kind.model_validate_json(await request.body() or b"{}"))
            return JSONResponse({"success": True} | await asyncio.wrap_future(reply))

        return route("POST", path, answer)

    async def generate(request: Request) -> Response:
        body = GenerateRequest.model_validate_json(await request.body())
        if body.stream:
            return StreamingResponse(_events(scheduler, body), media_type="text/event-stream")
        reply = scheduler.generate(body)
        try:
            return JSONResponse(await while_connected(request, asyncio.wrap_future(reply)))
        finally:
            scheduler.abort(reply)

    routes = [
        route("POST", "/generate", generate),
        Route("/health", Response()),
        fact("/model_info", lambda: {"weight_version": scheduler.weight_version, "is_generation": True}),
        fact(
            "/server_info",
            lambda: {"max_req_input_len": scheduler.capacity, "failed_fast_paths": scheduler.warnings},
        ),
        fact("/v1/loads", lambda: {"loads": [{"num_running_reqs": scheduler.running}]}),
        command(
            "/load_lora_adapter",
            _NewAdapter,
            lambda new: scheduler.load_adapter(new.lora_name, new.lora_path),
        ),
        command("/unload_lora_adapter", _Adapter, lambda old: scheduler.unload_adapter(old.lora_name)),
        command(
            "/update_weights_from_disk",
            _Weights,
            lambda new: scheduler.update_weights(new.model_path, new.weight_version),
        ),
        command("/flush_cache", _Nothing, lambda _: scheduler.flush_cache()),
        command("/pause_generation", _Pause, lambda _: scheduler.pause(True)),
        command("/continue_generation", _Nothing, lambda _: scheduler.pause(False)),
        # SGLang lacks this route, which lets a trainer on this device compute with the worker's own weights.
        command("/lend_weights", _Nothing, lambda _: scheduler.lend_weights()),
    ]
    return Starlette(routes=routes)


async def _events(scheduler: Scheduler, body: GenerateRequest) -> AsyncIterator[bytes]:
    chunks: asyncio.Queue[dict[str, Any] | None] = asyncio.Queue()
    loop = asyncio.get_running_loop()

    def put(chunk: dict[str, Any] | None) -> None:
        loop.call_soon_threadsafe(chunks.put_nowait, chunk)

    reply = scheduler.generate(body, put)
    reply.add_done_callback(lambda _: put(None))
    try:
        while True:
            # Tokens that were drawn while the last were being sent go out together.
            arrived = [await chunks.get(), *(chunks.get_nowait() for _ in range(chunks.qsize()))]
            yield b"".join(map(_event, filter(None, arrived)))
            if arrived[-1] is None:
                break
        yield _event(reply.result())
    except ArborError as error:
        yield _event({"error": {"message": str(error), "code": error.status}})
    finally:
        scheduler.abort(reply)
    yield b"data: [DONE]\n\n"


def _event(content: dict[str, Any]) -> bytes:
    return f"data: {json.dumps(content)}\n\n".encode()
