"""What a client's loop tells its run, such as its verdict, and how the run is doing on each task."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import AfterValidator, Field, StrictFloat

from arbor.api.messages import Metadata, Name, Text
from arbor.api.runs import Number, quick_json
from arbor.api.services import Server, User
from arbor.config.section import Section
from arbor.protocol.changes import Comparison, Verdict
from arbor.protocol.solving import Solved

router = APIRouter()

Json = dict[str, Any]

# Past this many warnings, a client can add no more, since the run's record holds them.
_MOST_WARNINGS = 100


class _LoopRewards(Section):
    reward_weights: dict[str, StrictFloat] = Field(default_factory=dict)
    pass_score: StrictFloat | None = None


def _with_usable_rewards(loop_options: Json) -> Json:
    """Check the two settings of a client's loop that the server reads, to tell which tasks are solved."""
    _LoopRewards.parse({name: loop_options.get(name) for name in _LoopRewards.model_fields})
    return loop_options


LoopOptions = Annotated[Metadata, AfterValidator(_with_usable_rewards)]


class GroupSize(Section):
    group_size: int


class Note(Section):
    text: Annotated[Name, Field(max_length=1000)]


class ClosingWord(Section):
    verdict: Comparison | None = None
    text: Annotated[Text, Field(max_length=16_384)]


@router.post("/runs/{job_id}/warnings")
async def add_warning(job_id: str, body: Note, server: Server, user: User) -> dict[str, Any]:
    """Show what only the client can notice among the run's warnings."""
    if len((run := server.runs.record(job_id, user)).warnings) < _MOST_WARNINGS:
        server.runs.controlled(run).journal.warn(body.text)
    return {}


@router.post("/runs/{job_id}/verdict")
async def set_verdict(job_id: str, body: ClosingWord, server: Server, user: User) -> dict[str, Any]:
    server.runs.journal(server.runs.record(job_id, user)).set_verdict(Verdict(body.verdict, body.text))
    return {}


@router.post("/runs/{job_id}/loop_options")
async def set_group_size(job_id: str, body: GroupSize, server: Server, user: User) -> Json:
    """Set the one loop option that a client may know only once the run has started, as it is inherited."""
    journal = server.runs.controlled(server.runs.record(job_id, user)).journal
    journal.steer({"loop_options": journal.record.loop_options | body.model_dump()}, {})
    return {}


@router.get("/runs/{job_id}/tasks")
async def list_tasks(
    job_id: str,
    server: Server,
    user: User,
    solved: Solved | None = None,
    offset: Number = 0,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> Response:
    run, tasks = server.runs.record(job_id, user), server.database.tasks
    data = tasks.listed(run.id, run.pass_score, solved, offset, limit)
    return quick_json(
        {"pass_score": run.pass_score, "counts": tasks.counts(run.id, run.pass_score), "data": data}
    )
