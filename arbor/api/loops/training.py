"""The routes of the Loops SDK's training client: start a run, queue a training call, or poll its result."""

import asyncio
import re
import secrets
import time
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request, Response
from pydantic import Field

from arbor.api.loops.data import PassBody
from arbor.api.loops.results import done, failed, outcome_of
from arbor.api.messages import Name
from arbor.api.parsing import LargeBodyRoute
from arbor.api.services import RetryKey, Server, Services, User
from arbor.api.training_sdks.bodies import AdamParams, Body, LoraSettings, Number, Seconds
from arbor.api.training_sdks.checks import DataChecks
from arbor.api.training_sdks.futures import POLL_SECONDS, Futures, Pending, future_id, result_of_call
from arbor.api.training_sdks.runs import driven_run, name_to_save, require_base_model, run_to_load, start_run
from arbor.errors import InvalidInput, NotFound
from arbor.runs.checkpoints.index import SNAPSHOT_SECONDS
from arbor.runs.creation import new_run_id
from arbor.runs.tinker.run import TinkerRun
from arbor.store.records import Checkpoint
from arbor.store.tinker_calls import CallFailure, LoadCall, SaveCall, TinkerCall
from arbor.store.tinker_paths import LOOPS, TinkerPath

router = APIRouter(route_class=LargeBodyRoute)

TRAINER = "/trainers/{run_id}"
# The id that the Loops SDK polls to wait for a run's start. Its other ids are training calls' numbers.
_START = "start"

Json = dict[str, Any]


class NewTrainer(Body):
    base_model: Name
    lora_rank: Annotated[int, Field(ge=1, le=1024)]
    seed: Number | None = None
    max_seq_len: int | None = None
    name: Name | None = None
    # The checkpoint that the new run starts from, which the SDK names here before it asks to load it.
    path: Name | None = None
    base_checkpoint: Name | None = None


class Init(Body):
    lora_rank: int


class LoopsOptimStepBody(Body):
    adam_params: AdamParams


class SaveBody(Body):
    name: Name
    ttl_seconds: Seconds | None = None
    # True for the SDK's `save_weights_and_get_sampling_client`. Such a save is temporary, and expires.
    bump_version: bool = False


class LoadBody(Body):
    path: Name


class Submitter:
    """Stores one request's training call in its run, under the request's idempotency key."""

    def __init__(self, run: TinkerRun, key: str) -> None:
        self.run, self._key = run, key

    async def submit(self, call: TinkerCall) -> Json:
        return {"operation_id": str(await self.run.accept(self._key, call))}


async def _caller(run_id: str, server: Server, user: User, key: RetryKey = None) -> Submitter:
    return Submitter(driven_run(server, run_id, user, "loops"), key or secrets.token_hex(16))


Calling = Annotated[Submitter, Depends(_caller)]


@router.post("/sessions")
async def create_session() -> Json:
    """The SDK asks for a session, but Arbor keeps nothing under one, so any id will do."""
    return {"session": {"id": secrets.token_hex(8)}}


@router.get("/capabilities")
async def capabilities(server: Server, user: User) -> Json:
    return {"supported_models": [{"model_name": name} for name in server.catalog.base_names(user)]}


@router.post("/trainers")
async def create_trainer(
    body: NewTrainer, request: Request, server: Server, futures: Pending, user: User
) -> Json:
    """Starts the run in the background, since the SDK gives this request only five minutes."""
    if body.base_checkpoint:
        raise InvalidInput("base_checkpoint is not supported; give that model as base_model")
    lora = LoraSettings(rank=body.lora_rank, seed=body.seed, train_unembed=False)
    options = {"resume": False} | (
        {} if body.max_seq_len is None else {"max_context_length": body.max_seq_len}
    )
    if body.path:
        metadata = run_to_load(
            TinkerPath.parse(body.path, LOOPS), False, server, user, body.base_model
        ).metadata
    else:
        await require_base_model(body.base_model, server, user)
        options, metadata = options | lora.options(), lora.metadata(body.base_model)
    metadata = metadata | {"user_metadata": {"name": body.name} if body.name else {}}
    run_id = new_run_id("loops", body.name)
    start_run(run_id, body.path or body.base_model, options, metadata, "loops", server, futures, user)
    url = f"{request.url_for('create_trainer')}/{run_id}"
    return {"run": {"id": run_id, "base_model": body.base_model, "base_url": url}}


@router.get(f"{TRAINER}/health")
async def health(run_id: str) -> Json:
    """Always healthy. The SDK's pings need no tracking, since an idle run frees its devices by itself."""
    return {}


@router.post(f"{TRAINER}/init_trainer_server", status_code=202)
async def init(run_id: str, body: Init, server: Server, user: User) -> Json:
    record = server.catalog.run(run_id, user)
    if record and (record.work_accepted or record.metadata.get("lora", {}).get("rank") != body.lora_rank):
        raise InvalidInput("a run cannot be reset; create a new training client")
    return {"operation_id": _START}


@router.post(f"{TRAINER}/forward", status_code=202)
async def forward(body: PassBody, caller: Calling) -> Json:
    return await caller.submit(await asyncio.to_thread(body.call, await DataChecks.of(caller.run), False))


@router.post(f"{TRAINER}/forward_backward", status_code=202)
async def forward_backward(body: PassBody, caller: Calling) -> Json:
    return await caller.submit(await asyncio.to_thread(body.call, await DataChecks.of(caller.run), True))


@router.post(f"{TRAINER}/optim_step", status_code=202)
async def optim_step(body: LoopsOptimStepBody, caller: Calling) -> Json:
    return await caller.submit(body.adam_params.call())


@router.post(f"{TRAINER}/save_state", status_code=202)
async def save_state(body: SaveBody, caller: Calling, server: Server) -> Json:
    return await caller.submit(_saving(TinkerPath(caller.run.id, "weights", body.name), body, server))


@router.post(f"{TRAINER}/save_weights_for_sampler", status_code=202)
async def save_weights_for_sampler(body: SaveBody, caller: Calling, server: Server) -> Json:
    return await caller.submit(_saving(TinkerPath(caller.run.id, "sampler_weights", body.name), body, server))


def _saving(address: TinkerPath, body: SaveBody, server: Services) -> SaveCall:
    now = time.time()
    seconds = SNAPSHOT_SECONDS if body.bump_version else body.ttl_seconds
    checkpoint = Checkpoint(0, now, snapshot=body.bump_version, expires_at=seconds and now + seconds)
    return SaveCall(name_to_save(address, server), checkpoint, address.kind == "weights", overwrite=True)


@router.post(f"{TRAINER}/load_state", status_code=202)
async def load_state(body: LoadBody, caller: Calling, server: Server, user: User) -> Json:
    return await caller.submit(_loading(body, False, server, user))


@router.post(f"{TRAINER}/load_state_with_optimizer", status_code=202)
async def load_state_with_optimizer(body: LoadBody, caller: Calling, server: Server, user: User) -> Json:
    return await caller.submit(_loading(body, True, server, user))


def _loading(body: LoadBody, optimizer: bool, server: Services, user: str | None) -> LoadCall:
    run_to_load(TinkerPath.parse(body.path, LOOPS), optimizer, server, user)
    return LoadCall(body.path, optimizer)


@router.get(f"{TRAINER}/operations/{{operation}}")
async def wait_for_operation(
    run_id: str, operation: str, server: Server, futures: Pending, user: User
) -> Response:
    with suppress(TimeoutError):
        async with asyncio.timeout(POLL_SECONDS):
            if operation == _START:
                return Response(await _started(run_id, server, futures, user), media_type="application/json")
            number = int(operation) if re.fullmatch("[0-9]{1,18}", operation) else 0
            if not (result := await result_of_call(server, run_id, number, user, queue={})):
                raise NotFound("there is no such operation, or its result has expired")
            return Response(
                await asyncio.to_thread(outcome_of, result, run_id), media_type="application/json"
            )
    return Response(status_code=408)


async def _started(run_id: str, server: Services, futures: Futures, user: str | None) -> bytes:
    if isinstance(outcome := await futures.result(user, future_id(run_id)), CallFailure):
        return failed(outcome)
    if not ((record := server.catalog.run(run_id, user)) and record.started):
        return failed(CallFailure("the server stopped while the run was starting", callers_fault=False))
    return done({"step": 0, "lora_rank": record.metadata.get("lora", {}).get("rank")})
