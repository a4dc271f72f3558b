"""Cancelling the work of an HTTP request whose client has disconnected, in the API and in the worker."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from starlette.requests import Request

from arbor.errors import ClientGone

T = TypeVar("T")


async def while_connected(request: Request, work: Awaitable[T]) -> T:
    """Await `work`, but cancel it if the client disconnects. The request's body must already be read."""
    task, gone = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientGone("the client disconnected")
        return task.result()
    finally:
        task.cancel()
        gone.cancel()
