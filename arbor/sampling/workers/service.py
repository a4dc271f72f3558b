"""A child process that answers HTTP requests: a worker or a router."""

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

REPLY_SECONDS = 3600
_POLL_SECONDS = 0.1
_FIRST_BACKOFF_SECONDS = 0.1


@dataclass(eq=False)
class Service:
    process: Process
    url: str
    http: aiohttp.ClientSession
    key: str = field(repr=False)
    timeouts: Timeouts

    async def request(
        self,
        method: str,
        route: str,
        body: dict[str, Any] | bytes | None = None,
        on_event: Callable[[bytes], None] | None = None,
    ) -> bytes:
        """Send a request and return the reply's body. `on_event` gets each event of a streamed reply.

        Raises ProcessFailed if there is no answer, and InvalidInput for a 400.
        """
        name = self.process.name
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}

        async def exchange() -> bytes:
            data = msgspec.json.encode(body) if isinstance(body, dict) else body
            try:
                async with self.http.request(
                    method, f"{self.url}/{route}", data=data, headers=headers
                ) as response:
                    if on_event and response.ok:
                        async for line in response.content:
                            if line.startswith(b"data: {"):
                                on_event(line.removeprefix(b"data: "))
                    reply = await response.read()
            except aiohttp.ClientError as error:
                raise ProcessFailed(f"the {name} does not answer: {error!r}") from None
            if response.status == 400:
                raise InvalidInput(f"the {name} refused {route}: {_message(reply)}")
            if not response.ok:
                raise ArborError(f"the {name} answered {route} with {response.status}: {_message(reply)}")
            return reply

        return await wait_unless_failed(
            self.process.failure, exchange(), REPLY_SECONDS, f"the {name}'s {route}"
        )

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

    async def answers_or_ends(self) -> None:
        """Wait until the process passes a health check, ends, or has been silent for `timeouts.health`."""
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
    """Check `condition` until it holds. SGLang and its router have no way to announce that they are ready."""
    while not await condition():
        await asyncio.sleep(_POLL_SECONDS)
