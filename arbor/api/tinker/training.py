"""The routes of the Tinker SDK's training client: start a run, or queue a training call such as a save."""

import asyncio
import time
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from google.protobuf.message import DecodeError
from pydantic import AfterValidator, AliasChoices, Field

from arbor.api.messages import Name
from arbor.api.services import Server, Services, User
from arbor.api.tinker import wire
from arbor.api.tinker.data import read_forward_backward
from arbor.api.tinker.results import call_id
from arbor.api.tinker.sessions import model_id
from arbor.api.training_sdks.bodies import (
    AdamParams,
    Body,
    Labels,
    LoraSettings,
    Number,
    OptimizerKind,
    Seconds,
)
from arbor.api.training_sdks.checks import DataChecks
from arbor.api.training_sdks.downloads import check_recipient
from arbor.api.training_sdks.futures import Futures, Pending
from arbor.api.training_sdks.runs import driven_run, name_to_save, require_base_model, run_to_load, start_run
from arbor.errors import InvalidInput
from arbor.runs.checkpoints.index import SNAPSHOT_SECONDS
from arbor.runs.tinker.lookup import live_tinker_run
from arbor.store.records import Checkpoint
from arbor.store.tinker_calls import SaveCall, TinkerCall
from arbor.store.tinker_paths import TinkerPath

router = APIRouter()

Promise = dict[str, str]


class NewModel(Body):
    session_id: Name
    model_seq_id: Number
    user_metadata: Labels = Field(default_factory=dict)
    optimizer_config: OptimizerKind = OptimizerKind()


class CreateModel(NewModel):
    base_model: Name
    lora_config: LoraSettings


class OfModel(Body):
    model_id: Name


class Numbered(OfModel):
    seq_id: Annotated[int, Field(ge=1, lt=2**31)]


class LoadWeights(NewModel):
    path: Name
    optimizer: bool
    base_model: Name | None = None


class TinkerOptimStepBody(Numbered):
    adam: AdamParams = Field(validation_alias=AliasChoices("adam_params", "optimizer_params"))


class SaveWeights(Numbered):
    path: Name | None = None
    kind: Literal["snapshot", "inflight"] = "snapshot"
    overwrite: bool = False
    ttl_seconds: Seconds | None = None
    user_metadata: Labels = Field(default_factory=dict)
    age_encryption_recipients: Annotated[
        list[Annotated[Name, AfterValidator(check_recipient)]], Field(max_length=32)
    ] = Field(default_factory=list)


@router.post("/create_model")
async def create_model(body: CreateModel, server: Server, futures: Pending, user: User) -> Promise:
    lora = body.lora_config
    metadata = lora.metadata(body.base_model)
    await require_base_model(body.base_model, server, user)
    return _start(body, body.base_model, lora.options() | {"resume": False}, metadata, server, futures, user)


@router.post("/load_weights")
async def load_weights(body: LoadWeights, server: Server, futures: Pending, user: User) -> Promise:
    source = run_to_load(TinkerPath.parse(body.path), body.optimizer, server, user, body.base_model)
    return _start(body, body.path, {"resume": body.optimizer}, source.metadata, server, futures, user)


def _start(
    body: NewModel,
    model: str,
    options: dict[str, Any],
    metadata: dict[str, Any],
    server: Services,
    futures: Futures,
    user: str | None,
) -> Promise:
    run_id = model_id(body.session_id, body.model_seq_id, user)
    metadata = metadata | {"user_metadata": body.user_metadata}
    return {"request_id": start_run(run_id, model, options, metadata, "tinker", server, futures, user)}


@router.post("/get_info")
async def get_info(body: OfModel, server: Server, user: User) -> dict[str, Any]:
    run = live_tinker_run(server.runs, body.model_id, user).record
    return {
        "model_id": run.id,
        "model_data": {"model_name": run.model, "tokenizer_id": run.model},
        "model_name": run.model,
        "is_lora": True,
        "lora_rank": run.metadata["lora"]["rank"],
    }


@router.post("/forward_backward")
async def forward_backward(request: Request, server: Server, user: User) -> Promise:
    try:
        message = await asyncio.to_thread(wire.ForwardBackwardRequest.pb().FromString, await request.body())
    except DecodeError:
        raise InvalidInput("the body must be a protobuf message; upgrade the tinker SDK") from None
    body = Numbered.parse({"model_id": message.model_id, "seq_id": message.seq_id})
    checks = await DataChecks.of(live_tinker_run(server.runs, body.model_id, user))
    return await _submit(body, await asyncio.to_thread(read_forward_backward, message, checks), server, user)


@router.post("/optim_step")
async def optim_step(body: TinkerOptimStepBody, server: Server, user: User) -> Promise:
    return await _submit(body, body.adam.call(), server, user)


@router.post("/save_weights")
async def save_weights(body: SaveWeights, server: Server, user: User) -> Promise:
    return await _save(body, "weights", server, user)


@router.post("/save_weights_for_sampler")
async def save_weights_for_sampler(body: SaveWeights, server: Server, user: User) -> Promise:
    return await _save(body, "sampler_weights" if body.path else "snapshots", server, user)


@router.post("/save_weights_external")
async def save_weights_external(body: SaveWeights, server: Server, user: User) -> Promise:
    return await _save(body, "external_weights", server, user)


async def _save(body: SaveWeights, kind: str, server: Services, user: str | None) -> Promise:
    name = name_to_save(TinkerPath(body.model_id, kind, body.path or str(body.seq_id)), server)
    now, snapshot = time.time(), kind == "snapshots"
    seconds = SNAPSHOT_SECONDS if snapshot else body.ttl_seconds
    metadata: dict[str, Any] = (
        {"kind": body.kind}
        if snapshot
        else {"user_metadata": body.user_metadata, "recipients": body.age_encryption_recipients}
    )
    checkpoint = Checkpoint(0, now, metadata, snapshot=snapshot, expires_at=seconds and now + seconds)
    return await _submit(body, SaveCall(name, checkpoint, kind == "weights", body.overwrite), server, user)


async def _submit(body: Numbered, call: TinkerCall, server: Services, user: str | None) -> Promise:
    await driven_run(server, body.model_id, user, "tinker").accept(body.seq_id, call)
    return {"request_id": call_id(body.model_id, body.seq_id)}
