"""Driving one worker process through SGLang's HTTP protocol."""

import asyncio
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol
from weakref import WeakSet

import msgspec

from arbor.errors import ArborError, DeadlineExceeded, InvalidInput, ProcessFailed, WorkersFailed
from arbor.protocol.loans import Loan
from arbor.sampling.workers.service import Service, backoff

log = logging.getLogger(__name__)

LOAD_TRIES = 5


class WorkerInfo(msgspec.Struct):
    # The most tokens, prompt and completion together, that one sequence can have on this worker.
    max_req_input_len: int
    # A warning for each optimised kernel that failed its self-test in the built-in worker, and is not used.
    failed_fast_paths: list[str] = []


class Borrower(Protocol):
    """A process that computes with a worker's weights."""

    async def lose_weights(self) -> None:
        """End the process, since the weights are about to go, or have gone."""


@dataclass(eq=False)
class Worker(Service):
    released: bool = False
    borrowers: WeakSet[Borrower] = field(default_factory=WeakSet)

    async def stop(self) -> None:
        """The borrowers end too, or the next worker would put a second copy of the weights on the device."""
        await asyncio.gather(*(each.lose_weights() for each in self.borrowers), super().stop())

    async def lend_weights(self) -> Loan:
        return msgspec.json.decode(await self.request("POST", "lend_weights"), type=Loan)

    async def info(self) -> WorkerInfo:
        return msgspec.json.decode(await self.request("GET", "server_info"), type=WorkerInfo)

    async def load_adapter(self, name: str, folder: Path) -> None:
        await self._load("load_lora_adapter", lora_name=name, lora_path=str(folder))

    async def unload_adapter(self, name: str) -> None:
        await self._control("unload_lora_adapter", lora_name=name)

    async def update_weights(self, folder: Path, version: str, interrupts: bool = False) -> None:
        """With `interrupts`, the samples under way go on with the new weights. Else there must be none."""
        if interrupts:
            await self.request("POST", "pause_generation", {"mode": "retract"})
        else:
            await self._wait_until_idle()
        await self._load("update_weights_from_disk", model_path=str(folder), weight_version=version)
        if interrupts:
            await self.request("POST", "continue_generation", {})

    async def release_cache(self) -> None:
        await self._wait_until_idle()
        self.released = True
        await self.request("POST", "release_memory_occupation", {"tags": ["kv_cache"]})

    async def resume_cache(self) -> None:
        if self.released:  # SGLang crashes if asked to reallocate a KV cache that it has not freed.
            self.released = False
            await self.request("POST", "resume_memory_occupation", {"tags": ["kv_cache"]})

    async def _wait_until_idle(self) -> None:
        """Wait for SGLang to go idle: just after a reply, reloading weights or freeing the KV cache fails."""
        await self.request("POST", "flush_cache?timeout=60")

    async def _load(self, route: str, **body: str) -> None:
        """Load weights, and retry even a refusal: SGLang also refuses on a read error or a lack of memory."""
        for attempt in range(1, LOAD_TRIES + 1):
            try:
                await self._control(route, **body)
                return
            except (ProcessFailed, DeadlineExceeded):
                raise
            except ArborError as error:
                if attempt == LOAD_TRIES:
                    raise (InvalidInput if error.status == 400 else WorkersFailed)(str(error)) from None
                log.info("Loading weights again, because %s", error)
            await backoff(attempt)

    async def _control(self, route: str, **body: str) -> None:
        reply = msgspec.json.decode(await self.request("POST", route, body))
        if not reply["success"]:
            raise ArborError(f"the worker refused {route}: {reply}")
