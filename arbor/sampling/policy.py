"""The weights that the workers serve under one model name, which a run replaces with each new version."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

from arbor.errors import ArborError, InvalidInput, ModelNotFound, copy_of
from arbor.processes.waiting import Activity, Changes, Cleanups, uninterrupted, wait_unless_failed
from arbor.sampling.helpers import Helpers
from arbor.sampling.models.model import Weights
from arbor.sampling.workers.fair_queue import Caller
from arbor.sampling.workers.generation import Decoding, Generation
from arbor.sampling.workers.pool import Pool
from arbor.store.folders import discard

WAIT_SECONDS = 3600


@dataclass
class _LoadedWeights:
    """One version of a policy as the workers hold it, with a count of the requests that are using it."""

    adapter: str | None = None
    # The folder that these weights were loaded from. It is deleted once a newer version has replaced them.
    folder: Path | None = None
    users: int = 0


class Policy:
    """A model as inference workers serve it: unchanging weights, or a run's, replaced as training goes on."""

    def __init__(self, pool: Pool, weights: Weights, max_staleness: int | None = None) -> None:
        """`max_staleness` is how many steps sampling may lag behind training. None means fixed weights."""
        self.pool = pool
        self.version = self._step = weights.step
        self._max_staleness = max_staleness
        self._loaded = _LoadedWeights()
        self.activity = Activity()
        self._why_frozen = "its weights are fixed"
        self._closed: ArborError | None = None
        self._changes = Changes()
        self._cleanups = Cleanups()
        self._helpers: dict[Weights, Policy] = {}
        self._opening = asyncio.create_task(self._open(weights))

    async def _open(self, weights: Weights) -> None:
        await self.pool.ready()
        if weights.adapter:
            with weights.adapter.reading():
                self._loaded = _LoadedWeights(await self._load_adapter(weights.adapter.path))

    async def _load_adapter(self, folder: Path) -> str:
        # Each adapter gets a fresh name, since workers key their prefix caches by the adapter's name.
        name = uuid.uuid4().hex
        await self.pool.load_adapter(name, folder)
        return name

    async def try_adapter(self, folder: Path) -> None:
        """Test an adapter by sampling one token, since SGLang loads some adapters only to crash on them."""
        name = await self._load_adapter(folder)
        try:
            async with self.pool.passage():
                await self._sample_a_token(name)
        finally:
            await uninterrupted(self.pool.unload_adapter(name))

    async def try_sampling(self) -> None:
        async with self.pinned() as (_, adapter):
            await self._sample_a_token(adapter)

    async def _sample_a_token(self, adapter: str | None) -> None:
        await self.pool.generate(Generation([0], Decoding(1, 1.0)), adapter, Caller(None, "trial"))

    def helper(self, weights: Weights) -> "Policy":
        """Frozen weights that are served for as long as this policy is. Its pool must be planned for them."""
        if self._closed:
            raise copy_of(self._closed)
        if weights not in self._helpers or self._helpers[weights].broken:
            self._helpers[weights] = Policy(self.pool.holding(weights.model), weights)
        return self._helpers[weights]

    async def load_helpers(self, helpers: Helpers) -> None:
        for weights in helpers.by_name.values():
            await self.helper(weights).ready()

    async def ready(self) -> None:
        await asyncio.shield(self._opening)

    @property
    def broken(self) -> bool:
        return self.pool.failure.done() or (self._opening.done() and self._opening.exception() is not None)

    @asynccontextmanager
    async def pinned(
        self, min_version: int = 0, may_span_versions: bool = False
    ) -> AsyncIterator[tuple[int, str | None]]:
        """Wait for recent enough weights, and keep them loaded. Yields their version and adapter name.

        A sample that `may_span_versions` does not hold up new full weights, but goes on with them.
        """
        with self.activity.using(), self._unless_deleted():
            await self.ready()
            if not self._is_fresh_enough(min_version):
                waiting = self._changes.until(
                    lambda: self._is_fresh_enough(min_version) or self._max_staleness is None
                )
                await wait_unless_failed(
                    self.pool.failure, waiting, WAIT_SECONDS, "waiting for a newer policy version"
                )
            async with self.pool.passage(may_span_versions):
                if self._closed:
                    raise copy_of(self._closed)
                if self.version < min_version:
                    raise InvalidInput(
                        f"the model stays at policy version {self.version}: {self._why_frozen}"
                    )
                loaded = self._loaded
                loaded.users += 1
                try:
                    yield self.version, loaded.adapter
                finally:
                    loaded.users -= 1
                    if not loaded.users:
                        self._changes.notify()

    @contextmanager
    def _unless_deleted(self) -> Iterator[None]:
        """Deleting a model takes away its files and workers, so report that in place of what then fails."""
        try:
            yield
        except Exception:
            if isinstance(self._closed, ModelNotFound):
                raise copy_of(self._closed) from None
            raise

    def _is_fresh_enough(self, min_version: int) -> bool:
        fresh = self._max_staleness is None or self._step - self.version <= self._max_staleness
        return fresh and self.version >= min_version

    def step_closed(self, step: int) -> None:
        """Note the last training step that has all its data. The weights' lag is measured from that step."""
        self._step = step

    async def publish(self, version: int, folder: Path | None, commit: Callable[[], None]) -> None:
        """Serve the weights in `folder` as `version`. Without a folder, the weights stay as they are.

        `commit` is called once the workers hold the new weights, but before any sample begins with them and
        before the old version's folder is deleted.
        """
        new = await self._load(version, folder) if folder else None
        try:
            commit()
        except ArborError as error:
            if new and new.adapter:
                self._cleanups.start(self.pool.unload_adapter(new.adapter))
            elif new:
                self.pool.fail(error)
            raise
        if new:
            self._cleanups.start(self._retire(self._loaded))
            self._loaded = new
        self.version = version
        self._changes.notify()

    async def _load(self, version: int, folder: Path) -> _LoadedWeights:
        if not self.pool.spec.exclusive:
            return _LoadedWeights(await self._load_adapter(folder), folder)
        await self.pool.update_weights(folder, str(version))
        return _LoadedWeights(folder=folder)

    async def _retire(self, loaded: _LoadedWeights, keep_folder: bool = False) -> None:
        """Unload a version and delete its folder. An adapter stays until its last request has finished."""
        try:
            if loaded.adapter:
                await self._changes.until(lambda: not loaded.users)
                await self.pool.unload_adapter(loaded.adapter)
        finally:
            if loaded.folder and not keep_folder:
                await discard(loaded.folder)

    def freeze(self, why: str) -> None:
        """Stop expecting new weights. Requests for a later version are refused, with `why` as the reason."""
        self._max_staleness, self._why_frozen = None, why
        self._changes.notify()

    def close(self, cause: ArborError) -> None:
        """Fail waiting requests with `cause`, and unload the adapter once it is idle. Its files are kept."""
        self._closed = cause
        self.freeze(str(cause))
        self._cleanups.start(self._unload())
        for helper in self._helpers.values():
            helper.close(cause)

    async def _unload(self) -> None:
        await asyncio.gather(self._opening, return_exceptions=True)
        await self._retire(_LoadedWeights() if self.broken else self._loaded, keep_folder=True)
