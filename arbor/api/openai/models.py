"""OpenAI's GET /v1/models, which lists the runs and base models that a user can sample from."""

from typing import Any

from fastapi import APIRouter

from arbor.api.episodes import EpisodeAddress
from arbor.api.services import Server, User
from arbor.errors import ModelNotFound

router = APIRouter()


@router.get("/models")
async def models(server: Server, user: User, address: EpisodeAddress) -> dict[str, Any]:
    """List the user's runs, newest first, then base models. An episode's URL lists only its own run."""
    runs = [server.runs.record(address.run_id, user)] if address else server.catalog.runs(user)
    created = {run.id: int(run.created_at) for run in runs if server.catalog.serves(run)}
    created |= dict.fromkeys([] if address else server.catalog.base_names(user), 0)
    data = [
        {"id": name, "object": "model", "created": when, "owned_by": "arbor"}
        for name, when in created.items()
    ]
    return {"object": "list", "data": data}


@router.get("/models/{name:path}")
async def model(name: str, server: Server, user: User, address: EpisodeAddress) -> dict[str, Any]:
    for entry in (await models(server, user, address))["data"]:
        if address or entry["id"] == name:
            return dict(entry, id=name)
    raise ModelNotFound(f"the model {name!r} is not in use here")
