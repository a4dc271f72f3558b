"""Calling a worker's process over HTTP, and watching its health."""

import asyncio
import contextlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from arbor.config.server import Timeouts
from arbor.errors import ArborError, DeadlineExceeded, InvalidInput, ProcessFailed
from arbor.processes.process import Process
from arbor.processes.waiting import wait_unless_failed

_REPLY_SECONDS = 3600
_POLL_SECONDS = 0.02
_FIRST_BACKOFF_SECONDS = 0.1

Body = dict[str, Any] | bytes | None
Listener = Callable[[list[bytes]], None]


@dataclass(eq=False)
class Service:
    process: Process
    url: str
    http: aiohttp.ClientSession
    timeouts: Timeouts
    # The latest check after a failed request, which requests that fail together all wait for.
    _checking: asyncio.Task[None] | None = field(default=None, init=False)

    async def request(
        self, method: str, route: str, body: Body = None, on_events: Listener | None = None
    ) -> bytes:
        """Send a request and return the reply's body. `on_events` gets a stream's events as they come.

        Raises ProcessFailed if there is no answer, and InvalidInput for a 400.
        """
        exchange, what = self._exchange(method, route, body, on_events), f"the {self.process.name}'s {route}"
        return await wait_unless_failed(self.process.failure, exchange, _REPLY_SECONDS, what)

    async def _exchange(self, method: str, route: str, body: Body, on_events: Listener | None) -> bytes:
        name, data = self.process.name, msgspec.json.encode(body) if isinstance(body, dict) else body
        try:
            async with self.http.request(method, f"{self.url}/{route}", data=data) as response:
                if on_events and response.ok:
                    await _read_events(response.content, on_events)
                reply = await response.read()
        except aiohttp.ClientError as error:
            raise ProcessFailed(f"the {name} does not answer: {error!r}") from None
        if response.status == 400:
            raise InvalidInput(f"the {name} refused {route}: {_message(reply)}")
        if not response.ok:
            raise ArborError(f"the {name} answered {route} with {response.status}: {_message(reply)}")
        return reply

    async def _healthy(self) -> bool:
        try:
            await self.request("GET", "health")
        except ArborError:
            return False
        return True

    async def wait_until_ready(self) -> None:
        await self.process.starting(poll(self._healthy), self.timeouts.start)

    async def _check_health(self) -> None:
        seconds = self.timeouts.health
        await wait_unless_failed(self.process.failure, poll(self._healthy), seconds, "a health check")

    async def cause_of_death(self) -> ArborError | None:
        """The process's exit error, if it has died. Health is checked first, since an exit is seen late."""
        if not self._checking or self._checking.done():
            self._checking = asyncio.create_task(self._answers_or_ends())
        await asyncio.shield(self._checking)
        return self.process.failure.result() if self.process.failure.done() else None

    async def _answers_or_ends(self) -> None:
        with contextlib.suppress(ArborError):
            await self._check_health()

    async def stop(self) -> None:
        await self.process.stop()

    async def watch(self) -> None:
        """Raises when the process ends, and stops a process that no longer answers health checks."""
        try:
            while True:
                await self._check_health()
                await asyncio.wait([self.process.failure], timeout=self.timeouts.health / 4)
        except DeadlineExceeded as error:
            raise await self.process.stop(f"{error} (timeouts.health)") from None


async def _read_events(content: aiohttp.StreamReader, on_events: Listener) -> None:
    """Pass on all the events that have arrived at once, so that a busy server does less for each."""
    unfinished = b""
    while arrived := await content.readany():
        *lines, unfinished = (unfinished + arrived).split(b"\n")
        if events := [line.removeprefix(b"data: ") for line in lines if line.startswith(b"data: {")]:
            on_events(events)


def _message(reply: bytes) -> str:
    text = reply.decode(errors="replace")
    with contextlib.suppress(ValueError):
        match json.loads(text):
            case {"error": {"message": message}} | {"error_message": message} | {"message": message}:
                return str(message)
    return text


async def backoff(failures: int) -> None:
    await asyncio.sleep(_FIRST_BACKOFF_SECONDS * 2 ** (failures - 1))


async def poll(condition: Callable[[], Awaitable[bool]]) -> None:
    """Check `condition` until it holds. SGLang has no way to announce that it is ready."""
    while not await condition():
        await asyncio.sleep(_POLL_SECONDS)
