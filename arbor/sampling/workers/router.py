"""Telling sglang-router which workers get traffic."""

from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from arbor.processes.waiting import wait_unless_failed
from arbor.sampling.workers.service import Service, poll

_CHANGE_SECONDS = 120


@dataclass(eq=False)
class Router(Service):
    # The URLs of the healthy workers that the router sends requests to.
    urls: set[str] = field(default_factory=set)

    async def follow(self, wanted: Callable[[], set[str]]) -> None:
        """Make the router's workers match the URLs from `wanted()`, and poll until it has applied that."""
        added: set[str] = set()
        removed: set[str] = set()

        async def settled() -> bool:
            workers = msgspec.json.decode(await self.request("GET", "workers"))["workers"]
            ids = {worker["url"]: worker["id"] for worker in workers}
            self.urls = {worker["url"] for worker in workers if worker["is_healthy"]}
            for url in ids.keys() - wanted() - removed:
                await self.request("DELETE", f"workers/{ids[url]}")
                removed.add(url)
            for url in wanted() - ids.keys() - added:
                await self.request("POST", "workers", {"url": url, "api_key": self.key})
                added.add(url)
            return self.urls == wanted()

        await wait_unless_failed(
            self.process.failure, poll(settled), _CHANGE_SECONDS, "changing the router's workers"
        )
