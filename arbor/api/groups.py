"""Reading a run's stored groups."""

import asyncio
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Depends, Path, Query, Response
from fastapi.responses import StreamingResponse
from msgspec.structs import asdict

from arbor.api.runs import Number, quick_json
from arbor.api.services import Server, User
from arbor.errors import NotFound
from arbor.runs.grpo.logs import log_of_run
from arbor.runs.grpo.transcripts import Form, transcript, with_advantages
from arbor.store.group_table import GroupSummary

JSON_LINES = "application/jsonl"

router = APIRouter(prefix="/runs/{job_id}")


async def _form(new_only: bool = False, as_messages: bool = False) -> Form:
    return Form(new_only, as_messages)


TranscriptForm = Annotated[Form, Depends(_form)]


@router.get("/rollouts")
async def export_rollouts(job_id: str, server: Server, user: User) -> Response:
    run = server.runs.record(job_id, user)
    lines = log_of_run(server.database.groups, run.id, await server.catalog.chat_of(run))
    return StreamingResponse(lines, media_type=JSON_LINES)


@router.get("/groups")
async def list_groups(job_id: str, step: Number, server: Server, user: User) -> Response:
    run = server.runs.record(job_id, user)
    stored = await server.database.groups.summaries(run.id, step)
    return await asyncio.to_thread(
        lambda: quick_json(
            {"data": [_described(number, step, summary) for number, summary in stored.items()]}
        )
    )


@router.get("/groups/{number}")
async def get_group(
    job_id: str,
    number: Annotated[int, Path(ge=1, lt=2**63)],
    server: Server,
    user: User,
    form: TranscriptForm,
    offset: Number = 0,
    limit: Annotated[int, Query(ge=1, le=256)] = 32,
) -> Response:
    run = server.runs.record(job_id, user)
    step, groups = server.database.groups.step_of(run.id, number), {}
    if step is not None:
        with suppress(FileNotFoundError):  # Old groups can be deleted while they are read; that gives a 404.
            groups = await server.database.groups.of_step(run.id, step)
    if step is None or number not in groups:
        raise NotFound(
            f"run {run.id} has no group {number}, or keeps it no longer "
            "(limits.stored_groups, limits.group_bytes)"
        )
    options, chat = run.options_at(step), await server.catalog.chat_of(run)

    def read() -> Response:
        wanted = with_advantages(groups, options).get(number, [])[offset : offset + limit]
        rollouts = [transcript(entry, options, chat, form) for entry in wanted]
        return quick_json(_described(number, step, GroupSummary.of(groups[number])) | {"items": rollouts})

    return await asyncio.to_thread(read)


def _described(number: int, step: int, summary: GroupSummary) -> dict[str, object]:
    return {"number": number, "step": step, **asdict(summary)}
