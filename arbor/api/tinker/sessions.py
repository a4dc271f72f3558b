"""The routes for Tinker's sessions. Nothing is stored of a session but a prefix of its runs' ids."""

import hashlib
import secrets
from typing import Any

from fastapi import APIRouter, Request

from arbor.api.messages import Name, Text
from arbor.api.services import Server, User
from arbor.api.training_sdks.bodies import Body
from arbor.api.training_sdks.futures import Pending
from arbor.errors import NotFound, ResultGone
from arbor.runs.tinker.lookup import live_runs_of_session

router = APIRouter()

REMEMBERED_AS_FINISHED = 1024
_NONCE = slice(len("tinker-"), len("tinker-") + 16)


class Reason(Body):
    type: Name = "success"


class Heartbeat(Body):
    session_id: str = ""


class Finish(Body):
    reason: Reason = Reason()
    detail: Text | None = None

    @property
    def client_error(self) -> str | None:
        cause = f"the session {self.reason.type}" + (f" ({self.detail[:500]})" if self.detail else "")
        return None if self.reason.type == "success" else cause


def _session_id(nonce: str, user: str | None) -> str:
    return f"tinker-{nonce}{hashlib.sha256(f'{nonce}{user}'.encode()).hexdigest()[:8]}"


def model_id(session: str, number: int | str, user: str | None) -> str:
    """The run id `SESSION:train:NUMBER`, which Tinker's SDK also computes. Refuses another user's session."""
    nonce = session[_NONCE]
    if not (nonce.isascii() and nonce.isalnum()) or session != _session_id(nonce, user):
        raise NotFound(f"there is no session {session!r}")
    return f"{session}:train:{number}"


@router.post("/client/config")
async def client_config(server: Server) -> dict[str, Any]:
    return {
        # Have the SDK upload training calls one by one, so a gap in their numbers means that one was refused.
        "parallel_fwdbwd_chunks": False,
        # Keep the SDK from splitting a training call over requests, so it is accepted or refused whole.
        "fwdbwd_max_chunk_len": 2**20,
        "fwdbwd_max_chunk_bytes_count": min(server.config.limits.body_bytes // 2, 2**25),
    }


@router.post("/client/dynamic_config")
async def dynamic_config() -> dict[str, Any]:
    return {"sample_cancel_enabled": True}


@router.post("/session_heartbeat")
async def heartbeat(
    request: Request, server: Server, user: User, body: Heartbeat | None = None
) -> dict[str, Any]:
    """Note that the session's client is alive. An idle run still gives up its devices in spite of this."""
    # The SDK's `close` can wait for ever on its heartbeats, unless one is answered with a 410.
    if body and body.session_id in request.app.state.finished_sessions:
        raise ResultGone("the session has finished")
    if body:
        for run in live_runs_of_session(server.runs, f"{body.session_id}:train:", user):
            run.holder.beat(body.session_id)
    return {}


@router.post("/telemetry")
async def discard_telemetry() -> dict[str, str]:
    return {"status": "accepted"}


@router.get("/healthz")
async def health() -> dict[str, str]:
    return {"status": "ok"}


@router.get("/get_server_capabilities")
async def capabilities(server: Server, user: User) -> dict[str, Any]:
    models = server.catalog.base_names(user)
    return {
        "supported_models": [{"model_name": name, "trainable": True, "sampleable": True} for name in models]
    }


@router.post("/create_session")
async def create_session(user: User) -> dict[str, str]:
    return {"session_id": _session_id(secrets.token_hex(8), user)}


@router.post("/sessions/{session}/finish")
async def finish(
    session: str, body: Finish, server: Server, futures: Pending, user: User, request: Request
) -> dict[str, Any]:
    for run in live_runs_of_session(server.runs, model_id(session, "", user), user):
        run.finish("cancelled" if body.client_error else "succeeded", body.client_error)
    futures.stop_samples_of(user, session)
    request.app.state.finished_sessions.append(session)
    return {}
