"""What happens because time has passed: idle runs park, waiting ones wake, and checkpoints expire."""

import asyncio
import contextlib

from arbor.errors import DevicesBusy, StorageFull
from arbor.runs.planner import Planner
from arbor.runs.registry import Registry
from arbor.sampling.models.catalog import Catalog
from arbor.sampling.policies import Policies

_CHECKS_PER_IDLE_TIMEOUT = 10
_QUEUE_SECONDS = 1
# A run that waits for devices parks another only after this long, since a quiet script may just be scoring.
_ABANDONED_SECONDS = 300


class Housekeeping:
    def __init__(
        self, runs: Registry, catalog: Catalog, policies: Policies, planner: Planner, idle_seconds: float
    ) -> None:
        self._runs, self._catalog, self._policies, self._planner = runs, catalog, policies, planner
        self._tasks = [
            asyncio.create_task(self._free_what_is_idle(idle_seconds)),
            asyncio.create_task(self._wake_runs_that_wait_for_devices()),
        ]

    async def _free_what_is_idle(self, seconds: float) -> None:
        while True:
            await asyncio.sleep(seconds / _CHECKS_PER_IDLE_TIMEOUT)
            self._policies.unload(list(self._policies.idle(seconds)))
            for run in self._runs.living(None):
                if run.phase.is_parked:
                    run.wake_if_needed()  # What blocked it may have passed.
                elif run.is_idle(seconds):
                    run.start_parking()
            await self._expire_checkpoints()

    async def _expire_checkpoints(self) -> None:
        for record in self._catalog.runs(None):
            if any(saved.expired for saved in record.checkpoints.values()):
                with contextlib.suppress(StorageFull, OSError):
                    await self._runs.checkpoints(self._runs.record(record.id, None)).expire()

    async def _wake_runs_that_wait_for_devices(self) -> None:
        """It polls, since devices mostly come free when their holder falls idle, which is not announced."""
        while True:
            await asyncio.sleep(_QUEUE_SECONDS)
            for run in self._runs.living(None):
                if isinstance(run.blocked_by, DevicesBusy) and run.record.needs_trainer:
                    spec = self._planner.pool_for(await run.model(), run.options)
                    await self._runs.make_room(spec, run.record.owner, _ABANDONED_SECONDS)
                    if self._policies.make_room(spec):
                        run.wake_if_needed()

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
