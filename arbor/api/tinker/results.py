"""Polling for the result of a request, which comes in the form that the SDK reads, or cancelling it."""

import asyncio
import re
from contextlib import suppress

import numpy as np
from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from arbor.api.messages import Name
from arbor.api.services import Server, User
from arbor.api.tinker import wire
from arbor.api.tinker.samplers import SamplerId, is_inflight
from arbor.api.training_sdks.bodies import Body
from arbor.api.training_sdks.futures import POLL_SECONDS, Pending, SdkResult, result_of_call
from arbor.errors import ResultGone
from arbor.protocol.disconnects import while_connected
from arbor.store.tinker_calls import (
    CallFailure,
    ForwardBackwardResult,
    LoadResult,
    OptimStepResult,
    SaveResult,
    TinkerResult,
)
from arbor.store.tinker_paths import TinkerPath

router = APIRouter()


def result_of(result: TinkerResult, model_id: str) -> SdkResult:
    match result:
        case ForwardBackwardResult():
            return _output(result)
        case OptimStepResult():
            return {"metrics": result.metrics}
        case SaveResult(name, checkpoint):
            path = str(TinkerPath.of(model_id, name))
            if checkpoint.snapshot:
                sampler = SamplerId(model_id, path, checkpoint.created_at, is_inflight(checkpoint))
                return {"sampling_session_id": str(sampler)}
            return {"path": path}
        case LoadResult():
            return {"path": result.source, "model_id": model_id}
        case CallFailure():
            return {"error": result.message, "category": "user" if result.callers_fault else "server"}


def _output(result: ForwardBackwardResult) -> bytes:
    records = []
    for logprobs, columns in zip(result.logprobs, result.columns, strict=True):
        data = np.array(logprobs, "<f4").tobytes()
        tensor = wire.BatchedTensor(
            data=data,
            offsets=np.array([0, len(data)], "<i8").tobytes(),
            dtype=wire.FLOAT32,
            trailing_shape=[columns] if columns else [],
        )
        records.append(wire.ArrayRecord(fields={"logprobs": tensor}, num_datums=1))
    output = wire.ForwardBackwardOutput(
        loss_fn_output_type="ArrayRecord", loss_fn_outputs=records, metrics={"loss:sum": result.loss}
    )
    return bytes(wire.ForwardBackwardOutput.serialize(output))


def call_id(model_id: str, number: int) -> str:
    return f"{number}@{model_id}"


class Poll(Body):
    request_id: Name


@router.post("/retrieve_future")
async def retrieve_future(
    body: Poll, request: Request, server: Server, futures: Pending, user: User
) -> Response:
    queue = {"queue_state": "active"}
    with suppress(TimeoutError):
        async with asyncio.timeout(POLL_SECONDS):
            if match := re.fullmatch(r"([0-9]{1,18})@(.+)", body.request_id):
                stored = await result_of_call(server, match[2], int(match[1]), user, queue)
                result = await asyncio.to_thread(result_of, stored, match[2]) if stored else None
            else:
                outcome = await while_connected(request, futures.result(user, body.request_id))
                result = result_of(outcome, "") if isinstance(outcome, CallFailure) else outcome
            if result is None:
                raise ResultGone("this request's result has expired, or was lost in a restart of the server")
            return (
                Response(result, media_type=wire.MEDIA_TYPE)
                if isinstance(result, bytes)
                else JSONResponse(result)
            )
    return JSONResponse(queue, 408)


@router.post("/cancel_future")
async def cancel_future(body: Poll, futures: Pending, user: User) -> dict[str, str]:
    futures.stop_sample(user, body.request_id)
    return {}
