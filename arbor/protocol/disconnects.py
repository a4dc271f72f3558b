"""Cancelling the work of an HTTP request whose client has disconnected, in the API and in the worker."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from starlette.requests import Request

from arbor.errors import ClientGone
from arbor.protocol.gathering import unless_interrupted

T = TypeVar("T")


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, but cancel it if the client disconnects. The request's body must already be read."""
    gone = asyncio.ensure_future(request.receive())
    try:
        return await unless_interrupted(work, gone, lambda: ClientGone("the client disconnected"))
    finally:
        gone.cancel()
