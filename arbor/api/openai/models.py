"""GET /v1/models."""

from typing import Any

from fastapi import APIRouter

from arbor.api.services import Server
from arbor.errors import ModelNotFound

router = APIRouter()


@router.get("/models")
async def models(server: Server) -> dict[str, Any]:
    """Every run's model, newest first, then the base models that have been used."""
    runs = [run for run in server.storage.database.runs() if run.started]
    bases = [run.model for run in runs] + server.policies.models.base_names(
        outside=server.storage.folders.root
    )
    created = {run.id: int(run.created_at) for run in runs} | dict.fromkeys(bases, 0)
    data = [
        {"id": name, "object": "model", "created": when, "owned_by": "arbor"}
        for name, when in created.items()
    ]
    return {"object": "list", "data": data}


@router.get("/models/{name:path}")
async def model(name: str, server: Server) -> dict[str, Any]:
    for entry in (await models(server))["data"]:
        if entry["id"] == name:
            return dict(entry)
    raise ModelNotFound(f"the model {name!r} is not in use here")
