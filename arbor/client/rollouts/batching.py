"""Merging many small requests into few, since each one costs the client and the server milliseconds."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Batcher(Generic[T]):
    """Has one request under way at a time. The names that are submitted meanwhile all go into the next."""

    def __init__(self, send: Callable[[list[str]], Awaitable[list[T]]]) -> None:
        """`send` makes one request, and returns an answer for each name."""
        self._send = send
        self._names: list[str] = []
        self._request: asyncio.Task[list[T]] | None = None

    async def submit(self, name: str) -> T:
        """Returns the name's answer. The name is sent even if the caller is cancelled."""
        if not (self._names and self._request):
            self._request = asyncio.create_task(self._send_after(self._request))
            # Read the request's error, or asyncio would log it once all its callers were cancelled.
            self._request.add_done_callback(lambda done: done.cancelled() or done.exception())
        place = len(self._names)
        self._names.append(name)
        return (await asyncio.shield(self._request))[place]

    async def _send_after(self, previous: asyncio.Task[list[T]] | None) -> list[T]:
        if previous:
            await asyncio.wait([previous])
        names, self._names = self._names, []
        return await self._send(names)
