"""Reading and deleting runs."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Query, Response

from arbor.api.messages import Name
from arbor.api.services import Server, Services, User
from arbor.protocol.run_state import RunState
from arbor.runs.description import described, described_checkpoints
from arbor.store.folders import size_on_disk
from arbor.store.records import RunRecord

router = APIRouter()

Number = Annotated[int, Query(ge=0, lt=2**63)]
# How long a request for a run's state waits for its next version. A stopping server waits for the request.
_LONGEST_WAIT_SECONDS = 1


def quick_json(value: object) -> Response:
    """Encode a JSON response with msgspec, since FastAPI's encoder blocks for a second on a large value."""
    return Response(msgspec.json.encode(value), media_type="application/json")


@router.get("/runs")
async def list_runs(server: Server, user: User) -> Response:
    runs = list(server.catalog.runs(user))
    of_live_runs = [_of_live_run(run, server) for run in runs]
    sizes = await server.disk_usage.of_runs(runs)

    def states() -> list[RunState]:
        return [
            replace(described(run, server.folders, size), **more)
            for run, size, more in zip(runs, sizes, of_live_runs, strict=True)
        ]

    return await asyncio.to_thread(lambda: quick_json({"data": states()}))


@router.get("/runs/{job_id}")
async def get_run(job_id: str, server: Server, user: User, after_version: Number | None = None) -> Response:
    if after_version is not None and (run := server.runs.record(job_id, user)).live:
        with suppress(TimeoutError):
            await asyncio.wait_for(server.runs.live(run).moved_on(after_version), _LONGEST_WAIT_SECONDS)
    return quick_json(await state_of(server.runs.record(job_id, user), server))


@router.delete("/runs/{job_id}")
async def delete_run(job_id: str, server: Server, user: User) -> dict[str, Any]:
    size = await asyncio.to_thread(size_on_disk, server.folders.run(server.runs.record(job_id, user).id))
    await server.runs.delete(server.runs.record(job_id, user))
    server.disk_usage.forget(job_id)
    return {"job_id": job_id, "deleted": True, "freed_bytes": size}


@router.put("/runs/{job_id}/holder/{client}")
async def beat(job_id: str, client: str, server: Server, user: User) -> dict[str, Any]:
    """Note a heartbeat from the client that drives the run. If they stop, the run shows as interrupted."""
    if session := server.sessions.find(job_id, user):
        session.beaten_at = time.monotonic()
    else:
        server.runs.controlled(server.runs.record(job_id, user)).holder.beat(client)
    return {}


@router.delete("/runs/{job_id}/holder/{client}")
async def release(
    job_id: str, client: str, server: Server, user: User, client_error: Name | None = None
) -> dict[str, Any]:
    if session := server.sessions.find(job_id, user):
        await server.sessions.close(session)
    else:
        server.runs.controlled(server.runs.record(job_id, user)).holder.release(client, client_error)
    return {}


@router.get("/runs/{job_id}/steps")
async def list_steps(
    job_id: str,
    server: Server,
    user: User,
    after: Number = 0,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 1000,
) -> Response:
    rows = server.database.step_rows(server.runs.record(job_id, user).id, after, limit)
    data = [{"step": step, "finished_at": at, "metrics": msgspec.Raw(metrics)} for step, at, metrics in rows]
    return quick_json({"data": data})


@router.get("/runs/{job_id}/checkpoints")
async def list_checkpoints(job_id: str, server: Server, user: User) -> Response:
    run = server.runs.record(job_id, user)
    return quick_json({"data": await asyncio.to_thread(described_checkpoints, run, server.folders)})


@router.delete("/runs/{job_id}/checkpoints/{name}")
async def delete_checkpoint(job_id: str, name: str, server: Server, user: User) -> dict[str, Any]:
    size = await asyncio.to_thread(server.folders.size, server.runs.record(job_id, user).id, name)
    await server.runs.delete_checkpoint(server.runs.record(job_id, user), name)
    return {"job_id": job_id, "name": name, "deleted": True, "freed_bytes": size}


async def state_of(run: RunRecord, server: Services) -> RunState:
    of_live_run = _of_live_run(run, server)
    return replace(described(run, server.folders, await server.disk_usage.of_run(run)), **of_live_run)


def _of_live_run(run: RunRecord, server: Services) -> dict[str, Any]:
    """The fields of a run's state that are not stored, such as why it waits. Empty for an ended run."""
    if not run.live:
        return {}
    live = server.runs.live(run)
    cause = str(live.blocked_by) if live.blocked_by else None
    return {
        "state": live.state,
        "waiting_for": cause if live.state == "queued" else None,
        # For a fine-tuning job, waiting for devices is normal and no error.
        "error": None if live.state == "queued" and run.queues_to_start else cause or run.public_error,
        "max_staleness": server.runs.max_staleness(live),
    }
