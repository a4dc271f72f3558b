"""OpenAI's GET /v1/models, which lists all that a user can sample from."""

from typing import Any

from fastapi import APIRouter

from arbor.api.episodes import Address, EpisodeAddress
from arbor.api.services import Server, User
from arbor.errors import ModelNotFound
from arbor.sampling.sampler import ServedModel

router = APIRouter()


def _entry(name: str, created: float, context: int | None) -> dict[str, Any]:
    # `max_model_len` is vLLM's field, by which agents know when to compact their history.
    fields = {"created": int(created), "owned_by": "arbor", "max_model_len": context}
    return {"id": name, "object": "model"} | fields


async def _entry_at(address: Address, name: str, own: ServedModel) -> dict[str, Any]:
    """The entry of the model that answers to `name` at an episode's address, whose policy is `own`."""
    served = own.helper(name) if address.reaches_a_helper(name) else own
    context = await served.context_length()
    return _entry(name, 0, min(context, served.options.max_prompt_length or context))


@router.get("/models")
async def models(server: Server, user: User, address: EpisodeAddress) -> dict[str, Any]:
    """List the user's aliases, runs, checkpoints and base models. An episode's URL lists only its own."""
    if address:
        own = await server.model_names.resolve(address.run_id, user)
        names = own.helpers.by_name if address.is_for_helpers else [address.run_id]
        return {"object": "list", "data": [await _entry_at(address, name, own) for name in names]}
    catalog = server.catalog
    aliases = [
        _entry(each.name, each.created_at, each.served.context_length) for each in server.aliases.of(user)
    ]
    runs, checkpoints = [], []
    for run in catalog.runs(user):
        context = run.planned.get("max_context_length")
        runs += [_entry(run.id, run.created_at, context)] if catalog.serves(run) else []
        for name, saved in run.listed_checkpoints.items():
            checkpoints.append(
                _entry(str(server.folders.checkpoint(run.id, name)), saved.created_at, context)
            )
    bases = [_entry(name, 0, catalog.known_context(name)) for name in catalog.base_names(user)]
    return {"object": "list", "data": aliases + runs + bases + checkpoints}


@router.get("/models/{name:path}")
async def model(name: str, server: Server, user: User, address: EpisodeAddress) -> dict[str, Any]:
    if address:
        return await _entry_at(address, name, await server.model_names.resolve(address.run_id, user))
    run = server.catalog.run_as_model(name, user)
    for entry in (await models(server, user, None))["data"]:
        if entry["id"] == (run.id if run else name):
            return {**entry, "id": name}
    raise ModelNotFound(f"the model {name!r} is not in use here")
