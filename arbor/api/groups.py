"""Reading a run's stored groups."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Path, Query, Response

from arbor.algorithms.rollouts import Group
from arbor.api.runs import Number, quick_json
from arbor.api.services import Server, User
from arbor.config.run import RunOptions
from arbor.errors import NotFound
from arbor.runs.grpo.transcripts import transcript, with_advantages

router = APIRouter(prefix="/runs/{job_id}/groups")


@router.get("")
async def list_groups(job_id: str, step: Number, server: Server, user: User) -> Response:
    run = server.runs.record(job_id, user)
    stored = server.groups.numbered(run.id, step)
    summaries = await asyncio.to_thread(lambda: [_summary(number, step, group) for number, group in stored])
    return quick_json({"data": summaries})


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
    if (step := server.groups.step_of(run.id, number)) is None:
        raise NotFound(f"run {run.id} has no group {number}, or keeps it no longer (limits.stored_groups)")
    options, stored = RunOptions.parse(run.options), server.groups.numbered(run.id, step)
    chat = (await server.catalog.base_of(run)).chat

    def read() -> dict[str, object]:
        groups = dict(stored)
        wanted = with_advantages(groups, options)[number][offset : offset + limit]
        rollouts = [transcript(entry, options, chat) for entry in wanted]
        return _summary(number, step, groups[number]) | {"items": rollouts}

    return quick_json(await asyncio.to_thread(read))


def _summary(number: int, step: int, group: Group) -> dict[str, object]:
    rewards = [rollout.reward for rollout in group.rollouts]
    return {"number": number, "step": step, "skipped": group.skipped, "rewards": rewards}
