"""The routes that the Tinker SDK calls. A training client becomes a run; a sampling client names weights."""

from collections import deque
from collections.abc import AsyncIterator

from fastapi import Depends, FastAPI

from arbor.api.tinker import checkpoints, results, sampling, sessions, training
from arbor.api.training_sdks import downloads, futures
from arbor.errors import DevicesBusy, InvalidInput, RunEnded

PREFIX = "/api/v1"
DOWNLOADS = f"{PREFIX}/downloads/"


async def _without_conflicts() -> AsyncIterator[None]:
    """Turns a 409 into a 400, since Tinker's SDK would retry a 409 for five minutes."""
    try:
        yield
    except (RunEnded, DevicesBusy) as error:
        raise InvalidInput(str(error)) from None


def serve_on(app: FastAPI) -> None:
    app.state.futures, app.state.links = futures.Futures(), downloads.Links()
    app.state.finished_sessions = deque(maxlen=sessions.REMEMBERED_AS_FINISHED)
    for module in (sessions, training, sampling, results, checkpoints, downloads):
        app.include_router(module.router, prefix=PREFIX, dependencies=[Depends(_without_conflicts)])
