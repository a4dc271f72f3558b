"""A base URL for each episode (one rollout's model calls), under which requests need not name their run."""

import asyncio
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response

from arbor.api.groups import TranscriptForm
from arbor.api.messages import EpisodeText, Name
from arbor.api.parsing import LargeBodyRoute
from arbor.api.runs import quick_json
from arbor.api.services import Server, Services, User
from arbor.config.section import Section
from arbor.errors import Forbidden, InvalidInput, NotFound, RunEnded, Unauthenticated
from arbor.protocol.episodes import HELPER_MODEL
from arbor.runs.episodes import Episodes
from arbor.runs.grpo.lookup import live_grpo_run
from arbor.runs.grpo.transcripts import described_turns

ADDRESS = "/runs/{job_id}/episodes/{episode:path}/v1"
HELPERS_ADDRESS = "/runs/{job_id}/helpers/{episode:path}/v1"
_PATH_AT_ADDRESS = re.compile(
    "/runs/(?P<run_id>[^/]+)/(?P<role>episodes|helpers)/(?P<name>.+)/v1/", re.DOTALL
)

router = APIRouter(route_class=LargeBodyRoute)


class _EpisodeName(Section):
    episode: EpisodeText


@dataclass(frozen=True)
class Address:
    run_id: str
    episode: str
    is_for_helpers: bool

    def reaches_a_helper(self, model: str) -> bool:
        return self.is_for_helpers or model == HELPER_MODEL


def address_of(request: Request, server: Services, user: str | None) -> Address | None:
    """The run and episode in a request's URL, or None for a request to a plain `/v1` route."""
    if not (path := _PATH_AT_ADDRESS.match(request.scope["path"])):
        return None
    # Raise for an unknown run id here, or sampling would look it up as a model on the Hugging Face hub.
    job_id = request.path_params["job_id"]
    run = server.sessions.find(job_id, user) or server.runs.record(job_id, user)
    episode = _EpisodeName.parse({"episode": request.path_params["episode"]}).episode
    return Address(run.id, episode, is_for_helpers=path["role"] == "helpers")


async def _address(request: Request, server: Server, user: User) -> Address | None:
    return address_of(request, server, user)


EpisodeAddress = Annotated[Address | None, Depends(_address)]


async def owner_of_episode(path: str, key: str, server: Services) -> str | None:
    """The user for whom a request with an episode's key samples. The key works at no other address."""
    if not (address := _PATH_AT_ADDRESS.match(path)):
        raise Forbidden("an episode's key can only sample, at its episode's base_url")
    with suppress(RunEnded, NotFound, InvalidInput):
        episodes = _episodes_of(address["run_id"], server, None)
        if await episodes.has_key(address["name"], key):
            return episodes.owner
    raise Unauthenticated("this key is for another episode, or its episode has ended")


def _episodes_of(job_id: str, server: Services, user: str | None, holder: str | None = None) -> Episodes:
    if session := server.sessions.find(job_id, user):
        return session.episodes
    run = live_grpo_run(server.runs, server.runs.record(job_id, user))
    run.holder.require(holder)
    return run.episodes


class Names(Section):
    names: list[EpisodeText]
    # The id under which the client sends heartbeats. The keys that it is given expire if those stop.
    holder: Name | None = None


@router.post("/runs/{job_id}/episodes/open")
async def open_episodes(job_id: str, body: Names, server: Server, user: User) -> Response:
    episodes = _episodes_of(job_id, server, user, body.holder)
    return quick_json({"data": await episodes.open(body.names, body.holder)})


@router.post("/runs/{job_id}/episodes/close")
async def close_episodes(job_id: str, body: Names, server: Server, user: User) -> Response:
    return quick_json({"data": await _episodes_of(job_id, server, user).close(body.names)})


@router.get("/runs/{job_id}/episodes/{name:path}")
async def get_episode(
    job_id: str, name: str, server: Server, user: User, form: TranscriptForm, last: bool = False
) -> Response:
    episodes = _episodes_of(job_id, server, user)
    chat = (await episodes.model()).chat

    def read() -> Response:
        stored = episodes.turns(name, only_last=last)
        turns = described_turns([each.sample for each in stored], chat, form)
        return quick_json(
            {"data": [{"id": each.id} | turn for each, turn in zip(stored, turns, strict=True)]}
        )

    return await asyncio.to_thread(read)
