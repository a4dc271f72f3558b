"""Opening and closing the sessions in which fixed weights are evaluated."""

from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict

from arbor.api.messages import Name
from arbor.api.services import Server, User
from arbor.config.basics import SAMPLING_OPTIONS
from arbor.config.run import RunOptions
from arbor.errors import InvalidInput
from arbor.runs.options import as_given

router = APIRouter(prefix="/sessions")


class NewSession(BaseModel):
    """Any key but `model` is one of the run options that decide how a model is sampled."""

    model_config = ConfigDict(extra="allow")

    model: Name


@router.post("")
async def open_session(
    body: NewSession, server: Server, user: User, only_check: bool = False
) -> dict[str, Any]:
    """With `only_check`, the model and the options are looked at, and nothing is loaded."""
    asked = as_given(body.model_extra or {})
    if unknown := asked.keys() - SAMPLING_OPTIONS:
        raise InvalidInput(
            f"{min(unknown)}: an evaluation's options are {', '.join(sorted(SAMPLING_OPTIONS))}"
        )
    defaults = server.config.training.defaults.model_dump(include=set(SAMPLING_OPTIONS), exclude_unset=True)
    options, weights = RunOptions.parse(defaults | asked), await server.catalog.result_of(body.model, user)
    weights = weights.quantised(options.quantization)
    served = await server.sessions.prepare(weights, options, user)
    return {
        "id": None if only_check else (await server.sessions.open(served, user)).id,
        "quantization": weights.model.quantization,
        "helpers": list(served.helpers.by_name),
    }


@router.delete("/{session_id}")
async def close_session(session_id: str, server: Server, user: User) -> dict[str, Any]:
    if session := server.sessions.find(session_id, user):
        await server.sessions.close(session)
    return {}
