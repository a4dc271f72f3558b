"""The routes with which a client starts a GRPO run, posts scored groups to it, saves it and ends it."""

import asyncio
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field

from arbor.algorithms.metrics import MAX_METRICS
from arbor.api.arbor_ai.clients import with_checkpoint_objects
from arbor.api.arbor_ai.initialization import ARBOR_AI_CLIENTS, read_initialization
from arbor.api.arbor_ai.names import bare_model_name
from arbor.api.items import Item
from arbor.api.messages import Metadata, Name, Text
from arbor.api.parsing import LargeBodyRoute
from arbor.api.refused_groups import StepRoute
from arbor.api.runs import state_of
from arbor.api.services import RetryKey, Server, Services, User
from arbor.api.verdicts import LoopOptions
from arbor.config.basics import MAX_REWARD
from arbor.config.run import NonNegativeInt
from arbor.config.section import Section, without_nulls
from arbor.protocol.episodes import trial_checkpoint
from arbor.protocol.feedback import MAX_GROUP_SIZE
from arbor.runs.grpo.lookup import live_grpo_run
from arbor.runs.grpo.run import NewGrpoRun, PostedGroup, receipt_for_repeat
from arbor.runs.options import as_given
from arbor.runs.requests import RebuildRequest
from arbor.store.records import RunRecord

router = APIRouter(prefix="/fine_tuning/grpo", route_class=LargeBodyRoute)


Json = dict[str, Any]


class Initialize(BaseModel):
    """The body that starts a run. Any key that is not listed here is one of the run's options."""

    model_config = ConfigDict(extra="allow")

    model: Name
    name: Annotated[Name, Field(max_length=200)] | None = None
    holder: Name | None = None
    # Options that count only where neither the request, a resumed checkpoint nor the server sets them.
    defaults: dict[str, Any] | None = None
    loop_options: LoopOptions | None = None


class RunRequest(Section):
    job_id: Name | None = None
    # The id under which the client sends heartbeats. It is refused if another client has taken the run over.
    holder: Name | None = None

    def record(self, server: Services, user: str | None) -> RunRecord:
        record = server.arbor_ai.run_for(self.job_id, user)
        if record.live:
            server.runs.live(record).holder.require(self.holder)
        return record


class Step(RunRequest):
    batch: Annotated[list[Item], Field(min_length=1, max_length=MAX_GROUP_SIZE)]
    batch_id: Annotated[int, Field(ge=-(2**63), lt=2**63)] | Name | None = None
    metrics: dict[str, Any] = Field(default_factory=dict)
    run_metadata: Metadata | None = None
    task: Annotated[Name, Field(max_length=200)] | None = None
    # The last step that the client has found healthy. Groups that carry one let the run be rolled back.
    good_step: NonNegativeInt | None = None
    # arbor-ai's clients send `model` and `update_inference_model`. Both are accepted and ignored.
    model: str | None = None
    update_inference_model: bool | None = None

    def usable_metrics(self) -> tuple[dict[str, float], list[str]]:
        """The posted metrics that can be stored, and a warning if others had to be dropped."""
        posted = without_nulls(self.metrics)
        usable = {
            name: float(value)
            for name, value in list(posted.items())[:MAX_METRICS]
            if isinstance(value, int | float)
            and abs(value) <= MAX_REWARD
            and name.isprintable()
            and 0 < len(name) <= 100
        }
        warning = (
            f"some posted metrics were dropped: a group may have {MAX_METRICS}, "
            "each a finite number with a name of up to 100 characters"
        )
        return usable, [warning] if len(usable) < len(posted) else []


class SaveCheckpoint(RunRequest):
    checkpoint_name: Name
    # Another checkpoint, to save in place of the run's present weights.
    copy_of: Name | None = None
    metadata: Metadata = Field(default_factory=dict)


class Rebuild(RunRequest):
    # The rate from here on. Without one, the run keeps its rate.
    learning_rate: Annotated[float, Field(ge=0)] | None = None
    reason: Annotated[Text, Field(max_length=1000)] = ""


class TryRate(Rebuild):
    # The episodes whose names begin with `trial-NUMBER~` sample the result.
    number: Annotated[int, Field(ge=1, le=99)]


class EndRun(RunRequest):
    client_error: Name | None = None


# DSPy 2.6 sends some requests without a body.
_NO_BODY = EndRun()


@router.post("/initialize")
async def initialize(body: Initialize, server: Server, user: User, key: RetryKey = None) -> Json:
    asked = read_initialization(body.model_extra or {}, has_holder=bool(body.holder))
    new = NewGrpoRun(
        model=bare_model_name(body.model),
        layers={
            "request": as_given(asked.options),
            "server": server.config.training.defaults.model_dump(exclude_unset=True),
            "client": as_given(body.defaults or {}),
        },
        holder=body.holder,
        client_kind=asked.client_kind,
        warnings=asked.warnings,
        user=user,
        retry_key=key,
        name=body.name,
        loop_options=body.loop_options or {},
    )
    return await _answer((await server.runs.start(new)).id, server, user)


async def step(body: Step, server: Server, user: User, key: RetryKey = None) -> Json:
    rollouts = await asyncio.to_thread(lambda: [rollout.posted() for rollout in body.batch])
    record = body.record(server, user)
    retry_keys = [f"key:{key}"] if key else []
    if body.batch_id is not None:
        of_content = await server.arbor_ai.retry_key(record, body.batch_id, rollouts)
        retry_keys.append(of_content or f"batch:{body.batch_id}")
    # arbor-ai's clients never retry a refused post, so theirs wait when the run's queue of groups is full.
    waits_for_room = record.client_kind in ARBOR_AI_CLIENTS
    posted = PostedGroup(
        rollouts,
        retry_keys,
        waits_for_room,
        *body.usable_metrics(),
        body.run_metadata,
        body.task,
        body.good_step,
    )
    # A retry of a group that is already stored gets the original answer, even after the run has ended.
    receipt = receipt_for_repeat(server.database.groups, record.id, posted)
    receipt = receipt or await live_grpo_run(server.runs, server.runs.record(record.id, user)).accept(posted)
    return await _answer(record.id, server, user) | {"receipt": asdict(receipt)}


router.add_api_route("/step", step, methods=["POST"], route_class_override=StepRoute)


@router.post("/check")
async def check(body: Step, server: Server, user: User) -> Json:
    """Refuse a batch as `step` would, and store nothing."""
    rollouts = await asyncio.to_thread(lambda: [rollout.posted() for rollout in body.batch])
    await live_grpo_run(server.runs, body.record(server, user)).check(rollouts)
    return {}


@router.post("/status")
async def status(server: Server, user: User, body: RunRequest = _NO_BODY) -> Json:
    record = body.record(server, user)
    server.arbor_ai.note_poll(record)
    return await _answer(record.id, server, user)


@router.post("/update_model")
async def update_model(server: Server, user: User, body: RunRequest = _NO_BODY) -> Json:
    record = body.record(server, user)
    if record.state != "succeeded":
        await server.runs.controlled(record).flush()
    return await _answer(record.id, server, user)


@router.post("/checkpoint")
async def checkpoint(body: SaveCheckpoint, server: Server, user: User) -> Json:
    run = server.runs.controlled(body.record(server, user))
    if body.copy_of:
        await server.runs.checkpoints(run.record).copy(body.copy_of, body.checkpoint_name, body.metadata)
    else:
        await run.checkpoint(body.checkpoint_name, body.metadata)
    record, path = run.record, server.folders.checkpoint(run.id, body.checkpoint_name)
    return with_checkpoint_objects(await _answer(run.id, server, user), record) | {"path": str(path)}


@router.post("/roll_back")
async def roll_back(body: Rebuild, server: Server, user: User) -> Json:
    """Undo the steps after the good step."""
    return await _rebuild(body, server, user, retrains=False)


@router.post("/try_rate")
async def try_rate(body: TryRate, server: Server, user: User) -> Json:
    """Train the steps after the good step again at another rate, as an adapter beside the run's own."""
    return await _rebuild(body, server, user, retrains=True, snapshot=trial_checkpoint(body.number))


@router.post("/adopt_rate")
async def adopt_rate(body: Rebuild, server: Server, user: User) -> Json:
    """Go on as if the steps after the good step had been trained at this rate."""
    return await _rebuild(body, server, user, retrains=True)


async def _rebuild(
    body: Rebuild, server: Services, user: str | None, retrains: bool, snapshot: str | None = None
) -> Json:
    run = live_grpo_run(server.runs, body.record(server, user))
    rate = run.record.options["learning_rate"] if body.learning_rate is None else body.learning_rate
    await run.rebuild(RebuildRequest(rate=rate, retrains=retrains, snapshot=snapshot, reason=body.reason))
    return await _answer(run.id, server, user)


@router.post("/terminate")
async def terminate(server: Server, user: User, body: EndRun = _NO_BODY) -> Json:
    record = body.record(server, user)
    if record.state != "succeeded":
        await server.runs.controlled(record).terminate(body.client_error)
    return await _answer(record.id, server, user)


@router.post("/cancel")
async def cancel(server: Server, user: User, body: EndRun = _NO_BODY) -> Json:
    record = body.record(server, user)
    if record.live:
        await server.runs.live(record).cancel(body.client_error)
    return await _answer(record.id, server, user)


async def _answer(run_id: str, server: Services, user: str | None) -> Json:
    record = server.runs.record(run_id, user)
    for_arbor_ai = server.arbor_ai.state_fields(record)
    return vars(await state_of(record, server)) | for_arbor_ai
