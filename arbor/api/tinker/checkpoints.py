"""The REST client's routes: listing runs and checkpoints, and publishing, expiring and deleting those."""

import asyncio
import time
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request

from arbor.api.messages import Name
from arbor.api.services import Server, Services, User
from arbor.api.training_sdks.bodies import Body, Seconds, date
from arbor.api.training_sdks.downloads import LINK_SECONDS, links_to
from arbor.errors import NotFound
from arbor.runs.checkpoints.index import CheckpointIndex
from arbor.runs.tinker.lookup import tinker_record, tinker_records
from arbor.runs.tinker.record import TinkerRecord
from arbor.store.tinker_paths import TinkerPath

router = APIRouter()

CHECKPOINT = "/training_runs/{model_id}/checkpoints/{kind}/{label}"
_TYPES = {"weights": "training", "sampler_weights": "sampler", "external_weights": "external"}

Json = dict[str, Any]


class Page(Body):
    limit: Annotated[int, Query(ge=1)] = 100
    offset: Annotated[int, Query(ge=0)] = 0

    def of(self, name: str, entries: list[Any]) -> Json:
        cursor = {"offset": self.offset, "limit": self.limit, "total_count": len(entries)}
        return {name: entries[self.offset : self.offset + self.limit], "cursor": cursor}


class WeightsInfo(Body):
    tinker_path: Name


class Lifetime(Body):
    ttl_seconds: Seconds | None = None


async def _run(model_id: str, server: Server, user: User) -> TinkerRecord:
    return tinker_record(server.runs, model_id, user)


Run = Annotated[TinkerRecord, Depends(_run)]


async def _own_checkpoint(run: Run, kind: str, label: str, server: Server) -> tuple[CheckpointIndex, str]:
    address = TinkerPath(run.id, kind, label)
    if kind not in _TYPES or address.name not in run.listed_checkpoints:
        raise NotFound(f"there is no checkpoint {str(address)!r}")
    return server.runs.checkpoints(run), address.name


OwnCheckpoint = Annotated[tuple[CheckpointIndex, str], Depends(_own_checkpoint)]


@router.get("/training_runs")
async def list_runs(page: Annotated[Page, Query()], server: Server, user: User) -> Json:
    listed = page.of("training_runs", tinker_records(server.catalog, user))
    return listed | {"training_runs": [await get_run(run, server) for run in listed["training_runs"]]}


@router.get("/training_runs/{model_id}")
async def get_run(run: Run, server: Server) -> Json:
    last = {entry["checkpoint_type"]: entry for entry in await _checkpoints_of(server, run)}
    return {
        "training_run_id": run.id,
        "base_model": run.model,
        "model_owner": run.owner or "",
        "is_lora": True,
        "lora_rank": run.metadata["lora"]["rank"],
        "corrupted": run.state == "failed",
        "last_request_time": date(run.last_call_at or run.created_at),
        "last_checkpoint": last.get("training"),
        "last_sampler_checkpoint": last.get("sampler"),
        "user_metadata": run.metadata["user_metadata"],
    }


@router.get("/training_runs/{model_id}/checkpoints")
async def list_checkpoints_of_run(run: Run, server: Server) -> Json:
    return {"checkpoints": await _checkpoints_of(server, run)}


@router.get("/checkpoints")
async def list_checkpoints(page: Annotated[Page, Query()], server: Server, user: User) -> Json:
    entries = await _checkpoints_of(server, *tinker_records(server.catalog, user))
    return page.of("checkpoints", sorted(entries, key=lambda entry: entry["time"], reverse=True))


@router.post("/weights_info")
async def weights_info(body: WeightsInfo, server: Server, user: User) -> Json:
    run, _ = server.catalog.checkpoint(TinkerPath.parse(body.tinker_path), user)
    lora = dict(run.metadata["lora"])
    return {"base_model": run.model, "is_lora": True, "lora_rank": lora.pop("rank"), **lora}


@router.delete(CHECKPOINT, status_code=204)
async def delete(run: Run, checkpoint: OwnCheckpoint, server: Server) -> None:
    await server.runs.delete_checkpoint(run, checkpoint[1])


@router.post(f"{CHECKPOINT}/publish", status_code=204)
async def publish(checkpoint: OwnCheckpoint) -> None:
    checkpoints, name = checkpoint
    checkpoints.set_public(name, public=True)


@router.delete(f"{CHECKPOINT}/publish", status_code=204)
async def unpublish(checkpoint: OwnCheckpoint) -> None:
    checkpoints, name = checkpoint
    checkpoints.set_public(name, public=False)


@router.put(f"{CHECKPOINT}/ttl", status_code=204)
async def set_lifetime(checkpoint: OwnCheckpoint, body: Lifetime) -> None:
    checkpoints, name = checkpoint
    checkpoints.set_expiry(name, body.ttl_seconds and time.time() + body.ttl_seconds)


async def _checkpoints_of(server: Services, *runs: TinkerRecord) -> list[Json]:
    """List the runs' checkpoints, oldest first, in a thread because their sizes are read from disk."""
    return await asyncio.to_thread(lambda: [entry for run in runs for entry in _entries(run, server)])


def _entries(run: TinkerRecord, server: Services) -> list[Json]:
    return [
        {
            "checkpoint_id": f"{address.kind}/{address.label}",
            "checkpoint_type": _TYPES[address.kind],
            "tinker_path": str(address),
            "base_model": run.model,
            "time": date(saved.created_at),
            "expires_at": saved.expires_at and date(saved.expires_at),
            "public": saved.public,
            "size_bytes": server.folders.size(run.id, name),
            "user_metadata": saved.metadata.get("user_metadata"),
        }
        for name, saved in run.listed_checkpoints.items()
        if (address := TinkerPath.of(run.id, name)).kind in _TYPES
    ]


@router.get(f"{CHECKPOINT}/external_weights_urls")
async def make_links(
    model_id: str, kind: str, label: str, request: Request, server: Server, user: User
) -> dict[str, Any]:
    urls = links_to(TinkerPath(model_id, kind, label), request, server, user)
    return {
        "urls": {name: url for name, (url, _) in urls.items()},
        "expires": date(time.time() + LINK_SECONDS),
    }
