"""An episode's own address, under which the sampling routes need no header and ignore `model`."""

import asyncio
from dataclasses import dataclass
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response

from arbor.api.groups import TranscriptForm
from arbor.api.messages import EpisodeText
from arbor.api.runs import quick_json
from arbor.api.services import Server, User
from arbor.config.section import Section
from arbor.runs.grpo.lookup import live_grpo_run
from arbor.runs.grpo.transcripts import described_turns

ADDRESS = "/runs/{job_id}/episodes/{episode:path}/v1"

router = APIRouter()


class _EpisodeName(Section):
    episode: EpisodeText


@dataclass(frozen=True)
class Address:
    run_id: str
    episode: str


async def _address(request: Request, server: Server, user: User) -> Address | None:
    if "episode" not in request.path_params:
        return None
    # An unknown run must not be taken for a model's name on the hub.
    run = server.runs.record(request.path_params["job_id"], user)
    return Address(run.id, _EpisodeName.parse({"episode": request.path_params["episode"]}).episode)


# None for a request to a plain route.
EpisodeAddress = Annotated[Address | None, Depends(_address)]


@router.post("/runs/{job_id}/episodes/{name:path}/close")
async def close_episode(job_id: str, name: str, server: Server, user: User) -> Response:
    """For a rollout that has failed. Later calls are refused."""
    run = live_grpo_run(server.runs, server.runs.record(job_id, user))
    activity = run.episodes.close(name)
    last_call = {"overflowed": activity.overflowed, "idle_seconds": activity.calls.idle_seconds}
    return quick_json(
        last_call | {"sample_ids": [each.id for each in await asyncio.to_thread(run.episode, name)]}
    )


@router.get("/runs/{job_id}/episodes/{name:path}")
async def get_episode(
    job_id: str, name: str, server: Server, user: User, form: TranscriptForm, last: bool = False
) -> Response:
    run = live_grpo_run(server.runs, server.runs.record(job_id, user))
    chat = (await run.model()).chat

    def read() -> Response:
        stored = run.last_of_episode(name) if last else run.episode(name)
        turns = described_turns([each.sample for each in stored], chat, form)
        return quick_json(
            {"data": [{"id": each.id} | turn for each, turn in zip(stored, turns, strict=True)]}
        )

    return await asyncio.to_thread(read)
