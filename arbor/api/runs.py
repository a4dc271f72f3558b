"""Reading runs."""

from typing import Annotated, Any

from fastapi import APIRouter, Query

from arbor.api.dialects import Dialect
from arbor.api.services import Server, Services, User
from arbor.store.records import RunRecord

router = APIRouter(prefix="/runs")


@router.get("")
async def list_runs(server: Server, user: User) -> dict[str, Any]:
    return {"data": [state_of(record, server) for record in server.catalog.runs(user)]}


@router.get("/{job_id}")
async def get_run(job_id: str, server: Server, user: User) -> dict[str, Any]:
    return state_of(server.runs.record(job_id, user), server)


@router.get("/{job_id}/steps")
async def list_steps(
    job_id: str,
    server: Server,
    user: User,
    after: Annotated[int, Query(ge=0, lt=2**63)] = 0,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> dict[str, Any]:
    steps = server.storage.database.steps(server.runs.record(job_id, user).id, after, limit)
    return {"data": [{"step": step, "metrics": metrics} for step, metrics in steps.items()]}


def state_of(run: RunRecord, server: Services) -> dict[str, Any]:
    pending = rounds.offer() if (rounds := server.rounds(run)) else [run.accepted]
    live = server.runs.live(run) if run.live else None
    return {
        "status": "success",
        "job_id": run.id,
        "kind": "tinker" if run.kind == "instructed" else run.kind,
        "state": run.state,
        "parked": live is not None and live.parked,
        "base_model": run.model,
        "current_model": run.id,
        "step": run.step,
        "policy_version": run.policy_version,
        "metrics": run.metrics,
        "error": str(live.obstacle) if live and live.obstacle else run.error,
        "warnings": run.warnings,
        "groups": {
            "accepted": run.accepted,
            "queued": run.queued,
            "trained": run.trained,
            "skipped": run.skipped,
        },
        "checkpoints": {name: _checkpoint(run, name, server) for name in run.listed_checkpoints},
        "last_checkpoint": next(reversed(run.listed_checkpoints), None),
        "pending_batch_ids": pending if run.live else [],
    }


def _checkpoint(run: RunRecord, name: str, server: Services) -> str | dict[str, Any]:
    folder = str(server.storage.folders.checkpoint(run.id, name))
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
