"""Starting a pool of workers when a model is first needed, and stopping it when nothing uses it any more."""

import asyncio

from arbor.processes.waiting import Cleanups
from arbor.sampling.workers.launcher import Launcher
from arbor.sampling.workers.pool import Pool
from arbor.sampling.workers.pool_spec import PoolSpec

_POOLS_ON_A_CPU = 4


class Pools:
    def __init__(self, launcher: Launcher, limit: int | None) -> None:
        self.limit = limit or (_POOLS_ON_A_CPU if launcher.layout.device == "cpu" else 1)
        self._launcher = launcher
        self._pools: list[Pool] = []
        self._stopping = Cleanups()

    @property
    def crowded(self) -> bool:
        """Whether the limit on pools is reached, so that a pool must stop before another can start."""
        return sum(not pool.failure.done() for pool in self._pools) >= self.limit

    def suiting(self, need: PoolSpec) -> Pool | None:
        alive = (pool for pool in self._pools if not pool.failure.done())
        return next((pool for pool in alive if pool.spec.suits(need, sum(pool.adapter_bytes.values()))), None)

    def acquire(self, need: PoolSpec) -> Pool:
        if not (pool := self.suiting(need)):
            # The new pool waits for any pools that are still stopping, since it may need their memory.
            pool = Pool(need, self._launcher, may_start=self._stopping.finish)
            self._pools.append(pool)
        pool.users += 1
        return pool

    def release(self, pool: Pool) -> None:
        pool.users -= 1
        if not pool.users:
            self._pools.remove(pool)
            self._stopping.start(pool.stop())

    async def close(self) -> None:
        await asyncio.gather(self._stopping.finish(), *(pool.stop() for pool in self._pools))
        await self._launcher.close()
