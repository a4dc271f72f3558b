"""Reading runs."""

from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Response

from arbor.api.dialects import Dialect
from arbor.api.services import Server, Services, User
from arbor.store.records import RunRecord

router = APIRouter()

Number = Annotated[int, Query(ge=0, lt=2**63)]


def quick_json(value: object) -> Response:
    """For long answers: FastAPI's own encoding would hold the server up for a second."""
    return Response(msgspec.json.encode(value), media_type="application/json")


@router.get("/runs")
async def list_runs(server: Server, user: User) -> Response:
    return quick_json({"data": [state_of(record, server) for record in server.catalog.runs(user)]})


@router.get("/runs/{job_id}")
async def get_run(job_id: str, server: Server, user: User) -> dict[str, Any]:
    return state_of(server.runs.record(job_id, user), server)


@router.get("/runs/{job_id}/steps")
async def list_steps(
    job_id: str,
    server: Server,
    user: User,
    after: Number = 0,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> Response:
    return quick_json({"data": server.database.steps(server.runs.record(job_id, user).id, after, limit)})


@router.get("/runs/{job_id}/checkpoints")
async def list_checkpoints(job_id: str, server: Server, user: User) -> dict[str, Any]:
    run = server.runs.record(job_id, user)
    data = [
        {
            "name": name,
            "step": saved.step,
            "created_at": saved.created_at,
            "path": str(server.folders.checkpoint(run.id, name)),
            "metadata": saved.metadata,
        }
        for name, saved in reversed(run.listed_checkpoints.items())
    ]
    return {"data": data}


def state_of(run: RunRecord, server: Services) -> dict[str, Any]:
    pending = rounds.offer() if (rounds := server.rounds(run)) else [run.group_counts.accepted]
    live = server.runs.live(run) if run.live else None
    return {
        "status": "success",
        "job_id": run.id,
        "name": run.name,
        "kind": run.public_kind,
        "state": run.state,
        "parked": live is not None and live.phase.is_parked,
        "created_at": run.created_at,
        "ended_at": run.ended_at,
        "base_model": run.model,
        "current_model": run.id,
        "step": run.step,
        "policy_version": run.policy_version,
        "metrics": run.metrics,
        "error": str(live.blocked_by) if live and live.blocked_by else run.error,
        "warnings": run.public_warnings,
        "groups": msgspec.structs.asdict(run.group_counts),
        "open_groups": run.groups_in_open_step,
        "max_staleness": server.runs.max_staleness(live) if live else None,
        "metadata": run.metadata,
        "checkpoints": {name: _checkpoint(run, name, server) for name in run.listed_checkpoints},
        "last_checkpoint": next(reversed(run.listed_checkpoints), None),
        "pending_batch_ids": pending if run.live else [],
    }


def _checkpoint(run: RunRecord, name: str, server: Services) -> str | dict[str, Any]:
    folder = str(server.folders.checkpoint(run.id, name))
    if run.dialect != Dialect.ARBOR_AI:
        return folder
    saved = run.checkpoints[name]
    return {
        "checkpoint_name": name,
        "checkpoint_dir": folder,
        "global_step": saved.step,
        "requested": True,
        "metadata": saved.metadata,
        "timestamp": saved.created_at,
    }
