"""Reading a run's stored groups."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Path, Query, Response

from arbor.api.runs import Number, quick_json
from arbor.api.services import Server, Services, User
from arbor.config.run import RunOptions
from arbor.errors import NotFound
from arbor.runs.transcripts import Judged, judge_step, transcript

router = APIRouter(prefix="/runs/{job_id}/groups")


@router.get("")
async def list_groups(job_id: str, step: Number, server: Server, user: User) -> Response:
    run = server.runs.record(job_id, user)
    judged = await _judged(run.id, step, RunOptions.parse(run.options), server)
    return quick_json({"data": [_summary(each, step) for each in judged]})


@router.get("/{number}")
async def get_group(
    job_id: str,
    number: Annotated[int, Path(ge=1, lt=2**63)],
    server: Server,
    user: User,
    offset: Number = 0,
    limit: Annotated[int, Query(ge=1, le=256)] = 32,
) -> Response:
    run = server.runs.record(job_id, user)
    if (step := server.storage.database.step_of_group(run.id, number)) is None:
        raise NotFound(f"run {run.id} has no group {number}, or keeps it no longer (limits.stored_groups)")
    options = RunOptions.parse(run.options)
    (judged,) = (each for each in await _judged(run.id, step, options, server) if each.number == number)
    chat = (await server.catalog.base_of(run)).chat
    wanted = list(zip(judged.group.rollouts, judged.advantages, strict=True))[offset : offset + limit]
    items = await asyncio.to_thread(lambda: [transcript(*pair, options, chat) for pair in wanted])
    return quick_json(_summary(judged, step) | {"items": items})


async def _judged(run_id: str, step: int, options: RunOptions, server: Services) -> list[Judged]:
    groups = server.storage.database.numbered_groups(run_id, step)
    return await asyncio.to_thread(lambda: judge_step(dict(groups), options))


def _summary(judged: Judged, step: int) -> dict[str, object]:
    rewards = [rollout.reward for rollout in judged.group.rollouts]
    return {"number": judged.number, "step": step, "skipped": judged.group.skipped, "rewards": rewards}
