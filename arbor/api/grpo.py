"""The seven GRPO routes."""

import asyncio
import json
from dataclasses import asdict
from typing import Annotated, Any, Self

from fastapi import APIRouter, Header
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from arbor.api.dialects import Dialect, Rounds, bare_model_name, read_initialization
from arbor.api.messages import AssistantReply, Episode, JsonObject, Messages, Name
from arbor.api.runs import state_of
from arbor.api.services import Server
from arbor.config.section import Section
from arbor.runs.items import ByEpisode, ByIds, ByText, PostedItem
from arbor.runs.run import ended

router = APIRouter(prefix="/fine_tuning/grpo")

MAX_GROUP_SIZE = 4096
MAX_METADATA_BYTES = 16384
# Far beyond any real score, and low enough for sums of squares to stay finite.
MAX_REWARD = 1e15

RunState = dict[str, Any]


class Initialize(BaseModel):
    """The other keys are the run's options."""

    model_config = ConfigDict(extra="allow")

    model: Name


class RunRequest(Section):
    job_id: Name | None = None


class Item(Section):
    reward: Annotated[float, Field(ge=-MAX_REWARD, le=MAX_REWARD)]
    sample_ids: Annotated[list[Name], Field(min_length=1)] | None = None
    episode: Episode | None = None
    messages: Messages | None = None
    completion: AssistantReply | None = None

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        self.posted()
        return self

    def posted(self) -> PostedItem:
        if self.sample_ids and self.episode:
            raise ValueError("an item has sample_ids or an episode, not both")
        if self.sample_ids:
            return PostedItem(ByIds(self.sample_ids), self.reward)
        if self.episode:
            return PostedItem(ByEpisode(self.episode), self.reward)
        if self.messages and self.completion:
            messages = [message.plain() for message in self.messages]
            return PostedItem(ByText(messages, self.completion.reply()), self.reward)
        raise ValueError("an item needs sample_ids, an episode, or messages with a completion")


class Step(RunRequest):
    batch: Annotated[list[Item], Field(min_length=1, max_length=MAX_GROUP_SIZE)]
    batch_id: int | Name | None = None
    # Old clients send these.
    model: str | None = None
    update_inference_model: bool | None = None
    metrics: dict[str, Any] | None = None


class SaveCheckpoint(RunRequest):
    checkpoint_name: Name
    metadata: JsonObject = Field(default_factory=dict)

    @field_validator("metadata")
    @classmethod
    def _check_size(cls, metadata: dict[str, Any]) -> dict[str, Any]:
        if len(json.dumps(metadata, ensure_ascii=False).encode()) > MAX_METADATA_BYTES:
            raise ValueError(f"must be at most {MAX_METADATA_BYTES} bytes of JSON")
        return metadata


# Old clients send no body at all.
_NEWEST = RunRequest()


@router.post("/initialize")
async def initialize(body: Initialize, server: Server) -> RunState:
    asked = read_initialization(body.model_extra or {})
    options = server.config.training.defaults.overridden_by(asked.options)
    run = await server.runs.start(bare_model_name(body.model), options, asked.dialect, asked.warnings)
    if asked.dialect.polls_for_batch_ids:
        server.rounds[run.id] = Rounds()
        run.released.add_done_callback(lambda _: server.rounds.pop(run.id))
    return state_of(run.record, server)


@router.post("/step")
async def step(
    body: Step, server: Server, idempotency_key: Annotated[Name | None, Header()] = None
) -> RunState:
    run = server.runs.live(body.job_id)
    items = [item.posted() for item in body.batch]
    retry_key: str | None
    if idempotency_key:
        retry_key = f"key:{idempotency_key}"
    elif run.id in server.rounds and isinstance(body.batch_id, int):
        retry_key = server.rounds[run.id].retry_key(body.batch_id, repr(items))
    else:
        retry_key = None if body.batch_id is None else f"batch:{body.batch_id}"
    receipt = await run.accept(items, retry_key)
    return state_of(run.record, server) | {"receipt": asdict(receipt)}


@router.post("/status")
async def status(server: Server, body: RunRequest = _NEWEST) -> RunState:
    record = server.runs.record(body.job_id)
    if not record.live and Dialect(record.dialect).polls_for_batch_ids:
        raise ended(record)  # Such a client never reads `state`, and would poll for ever.
    if record.id in server.rounds:
        server.rounds[record.id].polled()
    return state_of(record, server)


@router.post("/update_model")
async def update_model(server: Server, body: RunRequest = _NEWEST) -> RunState:
    record = server.runs.record(body.job_id)
    if record.state != "succeeded":
        await server.runs.live(record.id).flush()
    return state_of(server.runs.record(record.id), server)


@router.post("/checkpoint")
async def checkpoint(body: SaveCheckpoint, server: Server) -> RunState:
    run = server.runs.live(body.job_id)
    await run.checkpoint(body.checkpoint_name, body.metadata)
    return state_of(run.record, server)


@router.post("/terminate")
async def terminate(server: Server, body: RunRequest = _NEWEST) -> RunState:
    record = server.runs.record(body.job_id)
    if record.state != "succeeded":
        await server.runs.live(record.id).terminate()
    return state_of(server.runs.record(record.id), server)


@router.post("/cancel")
async def cancel(server: Server, body: RunRequest = _NEWEST) -> RunState:
    record = server.runs.record(body.job_id)
    if record.live:
        run = server.runs.live(record.id)
        run.end("cancelled")
        await asyncio.shield(run.released)
    return state_of(server.runs.record(record.id), server)
