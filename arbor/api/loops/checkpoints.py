"""Listing and downloading checkpoints. A checkpoint's id is its run's id, a colon and its name."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request

from arbor.api.messages import Name
from arbor.api.services import Server, Services, User
from arbor.api.training_sdks.bodies import Body, date
from arbor.api.training_sdks.downloads import links_to
from arbor.runs.tinker.lookup import tinker_record
from arbor.store.records import RunRecord
from arbor.store.tinker_paths import LOOPS, TinkerPath

router = APIRouter(prefix="/checkpoints")

Json = dict[str, Any]


class Validation(Body):
    checkpoint_path: Name


async def _address(checkpoint_id: str, server: Server, user: User) -> TinkerPath:
    run_id, _, name = checkpoint_id.rpartition(":")
    server.catalog.checkpoint(address := TinkerPath.of(run_id, name, LOOPS), user)
    return address


Address = Annotated[TinkerPath, Depends(_address)]


@router.get("")
async def list_checkpoints(server: Server, user: User, run_id: str = "", checkpoint_path: str = "") -> Json:
    if checkpoint_path:
        run, _ = server.catalog.checkpoint(address := TinkerPath.parse(checkpoint_path, LOOPS), user)
        names = [address.name]
    else:
        names = list((run := tinker_record(server.runs, run_id, user)).listed_checkpoints)
    return {"checkpoints": await asyncio.to_thread(lambda: [_described(run, name, server) for name in names])}


@router.post("/validate")
async def validate(body: Validation, server: Server, user: User) -> Json:
    server.catalog.checkpoint(TinkerPath.parse(body.checkpoint_path, LOOPS), user)
    return {}


@router.get("/{checkpoint_id}/source")
async def source(address: Address) -> Json:
    """The kind `s3` tells the Loops SDK to download the checkpoint through plain links."""
    return {"source": {"kind": "s3"}}


@router.get("/{checkpoint_id}/files")
async def files(
    address: Address,
    request: Request,
    server: Server,
    user: User,
    page_size: Annotated[int, Query(ge=1)] = 1000,
    page_token: Annotated[int, Query(ge=0)] = 0,
) -> Json:
    links = [
        {
            "url": url,
            "relative_file_name": name,
            "size_bytes": file.stat().st_size,
            "last_modified": date(file.stat().st_mtime),
        }
        for name, (url, file) in links_to(address, request, server, user).items()
    ]
    end = page_token + page_size
    next_page = end if end < len(links) else None
    return {"presigned_urls": links[page_token:end], "total_count": len(links), "next_page_token": next_page}


def _described(run: RunRecord, name: str, server: Services) -> Json:
    address = TinkerPath.of(run.id, name)
    return {
        "id": f"{run.id}:{name}",
        "run_id": run.id,
        "checkpoint_id": address.label,
        "checkpoint_type": "lora",
        "target": "trainer" if address.kind == "weights" else "sampler",
        "created_at": date(run.checkpoints[name].created_at),
        "base_model": run.model,
        "lora_adapter_config": {"r": run.metadata["lora"]["rank"]},
        "size_bytes": server.folders.size(run.id, name),
    }
