"""The workers of one model."""

import asyncio
import logging
from collections.abc import Awaitable
from pathlib import Path

import aiohttp

from arbor.config.server import DType, InferenceConfig
from arbor.errors import ArborError
from arbor.processes.devices import Layout
from arbor.processes.process import Process, python
from arbor.processes.waiting import Chores, Failure, unless
from arbor.sampling.models import Model
from arbor.sampling.worker import START_SECONDS, Decoding, Generation, Worker

log = logging.getLogger(__name__)


class Pool:
    def __init__(
        self, pools: "Pools", model: Model, dtype: DType, exclusive: bool, turn: Awaitable[None]
    ) -> None:
        self.model, self.dtype, self.exclusive = model, dtype, exclusive
        self.users = 0
        self.capacity = 0
        self.failure: Failure = asyncio.get_running_loop().create_future()
        self._pools = pools
        self._started = asyncio.Event()
        self._task = asyncio.create_task(self._live(turn))

    async def _live(self, turn: Awaitable[None]) -> None:
        await turn
        log.info("Starting a worker for %s", self.model.name)
        self._worker = Worker(self._pools.http, lambda port, key: self._pools.launch(self, port, key))
        try:
            await self._worker.wait_until_ready()
            self.capacity = await self._worker.capacity()
            self._started.set()
            raise await asyncio.shield(self._worker.process.failure)
        except ArborError as error:
            log.error("%s", error)
            self.failure.set_result(error)
        finally:
            await self._worker.process.stop()

    async def ready(self) -> None:
        await unless(self.failure, self._started.wait(), START_SECONDS, "starting the worker")

    async def generate(self, prompt: list[int], decoding: Decoding, adapter: str | None) -> Generation:
        return await self._worker.generate(prompt, decoding, adapter)

    async def load_adapter(self, name: str, folder: Path) -> None:
        await self._worker.load_adapter(name, folder)

    async def unload_adapter(self, name: str) -> None:
        await self._worker.unload_adapter(name)

    async def update_weights(self, folder: Path, version: str) -> None:
        await self._worker.update_weights(folder, version)

    async def stop(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])


class Pools:
    """Starts a pool for the first user of a model, and stops it after the last."""

    def __init__(self, config: InferenceConfig, layout: Layout, logs: Path) -> None:
        self.http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=None)
        )
        self._config, self._layout, self._logs = config, layout, logs
        self._pools: list[Pool] = []
        self._stopping = Chores()

    @property
    def crowded(self) -> bool:
        """Whether idle pools should make way before another starts."""
        return len(self._pools) >= (4 if self._layout.device == "cpu" else 1)

    def shared(self, model: Model, dtype: DType) -> Pool | None:
        for pool in self._pools:
            if (pool.model, pool.dtype, pool.exclusive, pool.failure.done()) == (model, dtype, False, False):
                return pool
        return None

    def acquire(self, model: Model, dtype: DType, exclusive: bool) -> Pool:
        """An exclusive pool is for a user that will replace its weights."""
        pool = None if exclusive else self.shared(model, dtype)
        if pool is None:
            pool = Pool(self, model, dtype, exclusive, turn=self._stopping.finish())
            self._pools.append(pool)
        pool.users += 1
        return pool

    def release(self, pool: Pool) -> None:
        pool.users -= 1
        if not pool.users:
            self._pools.remove(pool)
            self._stopping.start(pool.stop())

    def launch(self, pool: Pool, port: int, key: str) -> Process:
        command = python("arbor.worker", "--model-path", str(pool.model.folder.path), "--dtype", pool.dtype)
        command += ["--device", self._layout.device, "--host", "127.0.0.1", "--port", str(port)]
        command += ["--admin-api-key", key]
        if self._config.max_total_tokens:
            command += ["--max-total-tokens", str(self._config.max_total_tokens)]
        return Process("worker", command, self._logs, self._layout.environment(self._layout.inference_gpus))

    async def close(self) -> None:
        await asyncio.gather(self._stopping.finish(), *(pool.stop() for pool in self._pools))
        await self.http.close()
