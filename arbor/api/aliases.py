"""Promoting and rolling back aliases, their keys, and feedback on their replies."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, Self

import msgspec
from fastapi import APIRouter, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, StrictBool, model_validator

from arbor.api.arbor_ai.names import bare_model_name
from arbor.api.groups import JSON_LINES
from arbor.api.messages import Name
from arbor.api.runs import quick_json, state_of
from arbor.api.services import RetryKey, Server, Services, User
from arbor.config.basics import Requirement
from arbor.config.run import Reward
from arbor.config.section import ONE_OR_MORE, Section
from arbor.errors import InvalidInput
from arbor.protocol.aliases import AliasState, Gate, key_id, version_name
from arbor.protocol.changes import Comparison
from arbor.runs.episodes import MAX_TURNS_PER_ROLLOUT
from arbor.runs.grpo.logs import log_lines
from arbor.runs.options import Layers, as_given
from arbor.store.alias_table import AliasRecord, Version

router = APIRouter()

_TRAFFIC_HOURS = 7 * 24
_EXPORTED_AT_ONCE = 256

Label = Annotated[Name, Field(max_length=200)]


class Model(Section):
    model: Name
    # The model as the user typed it, before the client made a local folder's path absolute.
    typed_as: Name | None = None

    def name(self, server: Services, user: str | None) -> str:
        typed, catalog = self.typed_as, server.catalog
        if (
            typed
            and typed != self.model
            and (catalog.run_as_model(typed, user) or catalog.alias(typed, user))
        ):
            raise InvalidInput(
                f"{typed!r} is a folder here, and also a run or an alias; give ./{typed}, "
                "the run's id, or ALIAS@VERSION"
            )
        return bare_model_name(self.model)


class GateBody(Section):
    require: Requirement
    against: PositiveInt
    verdict: Comparison
    difference: float
    interval: tuple[float, float]
    tasks: Annotated[int, Field(ge=1, lt=2**63)]


class Promotion(Model):
    gate: GateBody | None = None


class Rollback(Section):
    from_version: PositiveInt | None = None


class Settings(Section):
    keep_replies_hours: Annotated[float, Field(ge=0, le=10 * 365 * 24)] = 0
    # 0 keeps all versions.
    keep_versions: Annotated[NonNegativeInt, Field(lt=2**31)] = 0


class NewKey(Section):
    label: Label | None = None


class NewCandidate(BaseModel):
    """Any key but `name` is one of the run's options."""

    model_config = ConfigDict(extra="allow")

    name: Label | None = None


class Rating(Section):
    # One reply, or all the replies of a conversation that the rating is for.
    response_id: Annotated[list[Name], Field(min_length=1, max_length=MAX_TURNS_PER_ROLLOUT), ONE_OR_MORE]
    reward: Reward | None = None
    label: StrictBool | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.reward is None) == (self.label is None):
            raise ValueError("feedback has either a reward or a label")
        return self


_ANY_VERSION, _NO_LABEL, _NO_OPTIONS = Rollback(), NewKey(), NewCandidate()


@router.get("/aliases")
async def list_aliases(server: Server, user: User) -> Response:
    return quick_json({"data": [_state(alias, server) for alias in server.aliases.of(user)]})


@router.get("/aliases/{name}")
async def get_alias(name: str, server: Server, user: User) -> Response:
    alias = server.aliases.named(name, user)
    return quick_json(_state(alias, server))


@router.put("/aliases/{name}")
async def promote(name: str, body: Promotion, server: Server, user: User, key: RetryKey = None) -> Response:
    gate = Gate(**body.gate.model_dump()) if body.gate else None
    alias = await server.aliases.promote(name, body.name(server, user), gate, user, key)
    return quick_json(_state(alias, server))


@router.post("/aliases/{name}/rollback")
async def roll_back(
    name: str, server: Server, user: User, body: Rollback = _ANY_VERSION, key: RetryKey = None
) -> Response:
    alias = await server.aliases.roll_back(name, body.from_version, user, key)
    return quick_json(_state(alias, server))


@router.post("/aliases/{name}/versions")
async def stage(name: str, body: Model, server: Server, user: User) -> dict[str, Any]:
    """Fix a model's present weights as a version that is not served, to evaluate and then promote."""
    version = await server.aliases.stage(name, body.name(server, user), user)
    return {"version": version.number, "model": version_name(name, version.number)}


@router.patch("/aliases/{name}")
async def configure(name: str, body: Settings, server: Server, user: User) -> Response:
    alias = await server.aliases.configure(name, body.model_dump(exclude_unset=True), user)
    return quick_json(_state(alias, server))


@router.delete("/aliases/{name}")
async def delete_alias(name: str, server: Server, user: User) -> dict[str, Any]:
    await server.aliases.delete(name, user)
    return {"name": name, "deleted": True}


@router.get("/aliases/{name}/traffic")
async def traffic(name: str, server: Server, user: User) -> dict[str, Any]:
    alias, table = server.aliases.named(name, user), server.database.aliases
    table.save_traffic()
    hours = table.traffic(alias.id, "hour", since=time.time() - 3600 * _TRAFFIC_HOURS)
    return {"versions": table.traffic(alias.id, "version"), "hours": hours}


@router.post("/aliases/{name}/keys")
async def create_key(name: str, server: Server, user: User, body: NewKey = _NO_LABEL) -> dict[str, str]:
    key = server.aliases.create_key(name, body.label, user)
    return {"id": key_id(key), "key": key}


@router.delete("/keys/{revoked_id}")
async def revoke_key(revoked_id: str, server: Server, user: User) -> dict[str, Any]:
    server.aliases.revoke_key(revoked_id, user)
    return {"id": revoked_id, "deleted": True}


@router.post("/aliases/{name}/feedback")
async def send_feedback(name: str, body: Rating, server: Server, user: User) -> dict[str, str]:
    reward = float(bool(body.label)) if body.reward is None else body.reward
    return {
        "outcome": await server.candidates.rate(server.aliases.named(name, user), body.response_id, reward)
    }


@router.get("/aliases/{name}/feedback")
async def export_feedback(name: str, server: Server, user: User) -> Response:
    replies = server.served_aliases.replies_of(server.aliases.named(name, user))

    def lines_after(number: int) -> tuple[int, bytes]:
        lines = []
        for rated in replies.rated_after(number, _EXPORTED_AT_ONCE):
            facts = {
                "reward": rated.reward,
                "ids": rated.sample_ids,
                "alias_version": rated.turns[-1].alias_version,
            }
            lines.append(log_lines(rated.turns, facts))
            number = rated.number
        return number, b"".join(lines)

    async def all_lines() -> AsyncIterator[bytes]:
        number, lines = await asyncio.to_thread(lines_after, 0)
        while lines:
            yield lines
            number, lines = await asyncio.to_thread(lines_after, number)

    return StreamingResponse(all_lines(), media_type=JSON_LINES)


@router.post("/aliases/{name}/candidate")
async def start_candidate(
    name: str, server: Server, user: User, body: NewCandidate = _NO_OPTIONS, key: RetryKey = None
) -> Response:
    defaults = server.config.training.defaults.model_dump(exclude_unset=True)
    layers: Layers = {"request": as_given(body.model_extra or {}), "server": defaults}
    job_id = await server.candidates.start(server.aliases.named(name, user), layers, body.name, key)
    return quick_json(await state_of(server.runs.record(job_id, user), server))


def _state(alias: AliasRecord, server: Services) -> AliasState:
    def fields(value: msgspec.Struct, *names: str) -> dict[str, Any]:
        return {name: msgspec.to_builtins(getattr(value, name)) for name in names}

    def described(version: Version) -> dict[str, Any]:
        path = (
            str(server.folders.version(alias.id, version.number))
            if version.copy and version.is_kept
            else None
        )
        own = {"version": version.number, "model": version.source, "kept": version.is_kept, "path": path}
        return own | fields(version, "step", "created_at")

    candidate = server.catalog.run(alias.candidate.job_id, None) if alias.candidate else None
    return AliasState(
        name=alias.name,
        version=alias.served.number,
        model=alias.served.source,
        previous_version=alias.stack[-2] if len(alias.stack) > 1 else None,
        created_at=alias.created_at,
        versions=list(map(described, alias.versions)),
        history=[fields(event, "at", "action", "version", "gate") for event in alias.history],
        keys=[fields(key, "id", "label", "created_at") for key in alias.keys],
        keep_replies_hours=alias.keep_replies_hours,
        keep_versions=alias.keep_versions,
        candidate=candidate.id if candidate else None,
    )
