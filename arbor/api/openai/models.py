"""OpenAI's GET /v1/models, which lists the runs and base models that a user can sample from."""

from typing import Any

from fastapi import APIRouter

from arbor.api.episodes import Address, EpisodeAddress
from arbor.api.services import Server, Services, User
from arbor.errors import ModelNotFound
from arbor.protocol.episodes import HELPER_MODEL
from arbor.sampling.sampler import ServedModel

router = APIRouter()


def _entry(name: str, created: float, context: int | None) -> dict[str, Any]:
    # `max_model_len` is vLLM's field, by which agents know when to compact their history.
    fields = {"created": int(created), "owned_by": "arbor", "max_model_len": context}
    return {"id": name, "object": "model"} | fields


async def _loaded_entry(name: str, served: ServedModel) -> dict[str, Any]:
    context = await served.context_length()
    return _entry(name, 0, min(context, served.options.max_prompt_length or context))


async def _at_address(address: Address, name: str, server: Services, user: str | None) -> dict[str, Any]:
    served = await server.model_names.resolve(address.run_id, user)
    is_helper = address.is_for_helpers or name == HELPER_MODEL
    return await _loaded_entry(name, served.helper(name) if is_helper else served)


@router.get("/models")
async def models(server: Server, user: User, address: EpisodeAddress) -> dict[str, Any]:
    """List the user's runs, newest first, then base models. An episode's URL lists only its own."""
    if address:
        helpers = (await server.model_names.resolve(address.run_id, user)).helpers.by_name
        names = helpers if address.is_for_helpers else [address.run_id]
        return {"object": "list", "data": [await _at_address(address, name, server, user) for name in names]}
    catalog = server.catalog
    runs = [
        _entry(run.id, run.created_at, run.planned.get("max_context_length"))
        for run in catalog.runs(user)
        if catalog.serves(run)
    ]
    bases = [_entry(name, 0, catalog.known_context(name)) for name in catalog.base_names(user)]
    return {"object": "list", "data": runs + bases}


@router.get("/models/{name:path}")
async def model(name: str, server: Server, user: User, address: EpisodeAddress) -> dict[str, Any]:
    if address:
        return await _at_address(address, name, server, user)
    for entry in (await models(server, user, None))["data"]:
        if entry["id"] == name:
            return dict(entry)
    raise ModelNotFound(f"the model {name!r} is not in use here")
