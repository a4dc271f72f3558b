"""The worker's HTTP routes, which follow SGLang's and hand their work to the scheduler."""

import asyncio
import json
import secrets
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Body, Depends, FastAPI, Header, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response, StreamingResponse

from arbor.errors import ArborError, InvalidInput, describe_problems
from arbor.protocol.disconnects import while_connected
from arbor.worker.scheduler import FutureReply, Scheduler
from arbor.worker.sequence import GenerateRequest

BodyString = Annotated[str, Body(embed=True)]


def create_app(scheduler: Scheduler, key: str) -> FastAPI:
    app = FastAPI(openapi_url=None)

    async def require_key(authorization: Annotated[str, Header()] = "") -> None:
        if not secrets.compare_digest(authorization.encode(), f"Bearer {key}".encode()):
            raise HTTPException(401)

    async def succeed(reply: FutureReply) -> dict[str, Any]:
        return {"success": True} | await asyncio.wrap_future(reply)

    @app.exception_handler(ArborError)
    async def refuse(request: Request, error: ArborError) -> JSONResponse:
        return JSONResponse({"success": False, "message": str(error)}, error.status)

    @app.exception_handler(RequestValidationError)
    async def refuse_body(request: Request, error: RequestValidationError) -> JSONResponse:
        return await refuse(request, InvalidInput(describe_problems(error.errors())))

    @app.get("/health")
    async def health() -> None:
        pass

    keyed = APIRouter(dependencies=[Depends(require_key)])

    @keyed.get("/model_info")
    async def model_info() -> dict[str, Any]:
        return {"weight_version": scheduler.weight_version, "is_generation": True}

    @keyed.get("/server_info")
    async def server_info() -> dict[str, Any]:
        return {"max_req_input_len": scheduler.capacity, "failed_fast_paths": scheduler.warnings}

    @keyed.get("/v1/loads")
    async def loads() -> dict[str, Any]:
        return {"loads": [{"num_running_reqs": scheduler.running}]}

    @keyed.post("/generate")
    async def generate(body: GenerateRequest, request: Request) -> Response:
        if body.stream:
            return StreamingResponse(_events(scheduler, body), media_type="text/event-stream")
        reply = scheduler.generate(body)
        try:
            return JSONResponse(await while_connected(request, asyncio.wrap_future(reply)))
        finally:
            scheduler.abort(reply)

    @keyed.post("/load_lora_adapter")
    async def load_lora_adapter(lora_name: BodyString, lora_path: BodyString) -> dict[str, Any]:
        return await succeed(scheduler.load_adapter(lora_name, Path(lora_path)))

    @keyed.post("/unload_lora_adapter")
    async def unload_lora_adapter(lora_name: BodyString) -> dict[str, Any]:
        return await succeed(scheduler.unload_adapter(lora_name))

    @keyed.post("/flush_cache")
    async def flush_cache() -> dict[str, Any]:
        return await succeed(scheduler.flush_cache())

    @keyed.post("/pause_generation")
    async def pause_generation(mode: Annotated[Literal["retract"], Body(embed=True)]) -> dict[str, Any]:
        return await succeed(scheduler.pause(True))

    @keyed.post("/continue_generation")
    async def continue_generation() -> dict[str, Any]:
        return await succeed(scheduler.pause(False))

    @keyed.post("/lend_weights")
    async def lend_weights() -> dict[str, Any]:
        """Let a trainer on this device compute with the worker's own weights. SGLang lacks this."""
        return await succeed(scheduler.lend_weights())

    @keyed.post("/update_weights_from_disk")
    async def update_weights_from_disk(
        model_path: BodyString,
        weight_version: Annotated[str | None, Body()] = None,
    ) -> dict[str, Any]:
        return await succeed(scheduler.update_weights(Path(model_path), weight_version))

    app.include_router(keyed)
    return app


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
