"""GET /v1/models."""

from typing import Any

from fastapi import APIRouter

from arbor.api.services import Server, User
from arbor.errors import ModelNotFound

router = APIRouter()


@router.get("/models")
async def models(server: Server, user: User) -> dict[str, Any]:
    """The models of the user's runs, newest first, then base models."""
    runs = [run for run in server.catalog.runs(user) if run.is_model]
    created = {run.id: int(run.created_at) for run in runs} | dict.fromkeys(
        server.catalog.base_names(user), 0
    )
    data = [
        {"id": name, "object": "model", "created": when, "owned_by": "arbor"}
        for name, when in created.items()
    ]
    return {"object": "list", "data": data}


@router.get("/models/{name:path}")
async def model(name: str, server: Server, user: User) -> dict[str, Any]:
    for entry in (await models(server, user))["data"]:
        if entry["id"] == name:
            return dict(entry)
    raise ModelNotFound(f"the model {name!r} is not in use here")
