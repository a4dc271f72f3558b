"""`chat/launch` and `chat/kill`, with which DSPy's providers start and stop a model."""

import logging
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict

from arbor.api.arbor_ai.names import bare_model_name
from arbor.api.messages import Name
from arbor.api.services import Server, User
from arbor.config.section import without_nulls

log = logging.getLogger(__name__)

router = APIRouter(prefix="/chat")


class LaunchBody(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: Name
    launch_kwargs: dict[str, Any] | None = None


class KillBody(BaseModel):
    job_id: Name = "*"


_EVERYTHING = KillBody()


@router.post("/launch")
async def launch(body: LaunchBody, server: Server, user: User) -> dict[str, Any]:
    name = bare_model_name(body.model)
    warnings = [
        f"{key!r} has no effect: the server's config decides how models are served"
        for key in without_nulls((body.launch_kwargs or {}) | (body.model_extra or {}))
    ]
    for warning in warnings:
        log.warning("Launching %r: %s", name, warning)
    served = await server.model_names.resolve(name, user)
    async with served.policy() as policy, policy.pinned():
        return {"message": f"{name} is ready", "job_id": name, "model": name, "warnings": warnings}


@router.post("/kill")
async def kill(server: Server, user: User, body: KillBody = _EVERYTHING) -> dict[str, Any]:
    """Unload idle models. A model in use stays, and an unloaded one starts again on its next request."""
    count = await server.model_names.unload(
        None if body.job_id == "*" else bare_model_name(body.job_id), user
    )
    return {"message": f"unloaded {count} model(s)"}
