"""The weights that answer to one name, from version to version."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from arbor.errors import InvalidInput
from arbor.processes.waiting import Changes, Chores, unless
from arbor.sampling.models import Weights
from arbor.sampling.pool import Pool
from arbor.store.folders import discard

WAIT_SECONDS = 3600


@dataclass
class _Loaded:
    """One set of weights on the workers."""

    adapter: str | None = None
    # A published folder, to be deleted with it.
    folder: Path | None = None
    users: int = 0


class Policy:
    """Fixed weights, or a run's. A run tells it of each closed `step`, and publishes each version."""

    def __init__(self, pool: Pool, weights: Weights, max_staleness: int | None = None) -> None:
        """Without `max_staleness`, no other version will ever come."""
        self.pool = pool
        self.version = self._step = weights.step
        self._max_staleness = max_staleness
        self._loaded = _Loaded()
        self._callers = 0
        self._end = "its weights are fixed"
        self._changes = Changes()
        self._chores = Chores()
        self._opening = asyncio.create_task(self._open(weights))

    async def _open(self, weights: Weights) -> None:
        await self.pool.ready()
        if weights.adapter:
            self._loaded = _Loaded(await self._load_adapter(weights.adapter.path))

    async def _load_adapter(self, folder: Path) -> str:
        # Workers cache by name, so no name is ever used twice.
        name = uuid.uuid4().hex
        await self.pool.load_adapter(name, folder)
        return name

    async def ready(self) -> None:
        await asyncio.shield(self._opening)

    @property
    def idle(self) -> bool:
        return not self._callers

    @property
    def broken(self) -> bool:
        return self.pool.failure.done() or (self._opening.done() and self._opening.exception() is not None)

    @property
    def untrained(self) -> bool:
        return self._step == 0

    @asynccontextmanager
    async def pinned(self, min_version: int = 0) -> AsyncIterator[tuple[int, str | None]]:
        """Wait for a fresh enough version, and keep it on the workers. Gives its number and its adapter."""
        self._callers += 1
        try:
            await self.ready()
            if not self._serves(min_version):
                waiting = self._changes.until(
                    lambda: self._serves(min_version) or self._max_staleness is None
                )
                await unless(self.pool.failure, waiting, WAIT_SECONDS, "waiting for a newer policy version")
            if self.version < min_version:
                raise InvalidInput(f"the model stays at policy version {self.version}: {self._end}")
            async with self.pool.gate.passage():
                loaded = self._loaded
                loaded.users += 1
                try:
                    yield self.version, loaded.adapter
                finally:
                    loaded.users -= 1
                    if not loaded.users:
                        self._changes.notify()
        finally:
            self._callers -= 1

    def _serves(self, min_version: int) -> bool:
        fresh = self._max_staleness is None or self._step - self.version <= self._max_staleness
        return fresh and self.version >= min_version

    def step_closed(self, step: int) -> None:
        self._step = step

    async def publish(self, version: int, folder: Path | None) -> None:
        """Serve `folder` as `version` from now on. With no folder, the weights are the same as before."""
        if folder:
            try:
                old, self._loaded = self._loaded, await self._load(version, folder)
            except BaseException:
                self._chores.start(discard(folder))
                raise
            self._chores.start(self._retire(old))
        self.version = version
        self._changes.notify()

    async def _load(self, version: int, folder: Path) -> _Loaded:
        if not self.pool.spec.exclusive:
            return _Loaded(await self._load_adapter(folder), folder)
        await self.pool.update_weights(folder, str(version))
        return _Loaded(folder=folder)

    async def _retire(self, loaded: _Loaded) -> None:
        await self._changes.until(lambda: not loaded.users)
        try:
            if loaded.adapter:
                await self.pool.unload_adapter(loaded.adapter)
        finally:
            if loaded.folder:
                await discard(loaded.folder)

    def freeze(self, why: str) -> None:
        """No other version will come."""
        self._max_staleness, self._end = None, why
        self._changes.notify()

    async def unload(self) -> None:
        """Take an idle policy's adapter off the workers. Its last folder stays."""
        if self._loaded.adapter and not self.broken:
            await self.pool.unload_adapter(self._loaded.adapter)
