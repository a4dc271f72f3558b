"""What happens because time has passed: idle runs park, waiting ones wake, and checkpoints expire."""

import asyncio
import contextlib

from arbor.errors import DevicesBusy, StorageFull
from arbor.runs.facilities import Facilities
from arbor.runs.registry import Runs

_IDLE_CHECKS = 10
_QUEUE_SECONDS = 1
# Work that can wait takes no devices from a script that may only be scoring its samples.
_ABANDONED_SECONDS = 300


class Housekeeping:
    def __init__(self, runs: Runs, shared: Facilities) -> None:
        self._runs, self._shared, self._policies = runs, shared, shared.policies
        self._tasks = [
            asyncio.create_task(chore) for chore in (self._free_what_is_idle(), self._serve_the_queue())
        ]

    async def _free_what_is_idle(self) -> None:
        seconds = self._shared.config.timeouts.idle
        while True:
            await asyncio.sleep(seconds / _IDLE_CHECKS)
            self._policies.unload(list(self._policies.idle(seconds)))
            for run in self._runs.living(None):
                if run.parked:
                    run.wake_if_behind()  # What stood in its way may have gone.
                elif run.activity.idle(seconds) and not run.record.behind:
                    run.let_park()
            await self._expire_checkpoints()

    async def _expire_checkpoints(self) -> None:
        for record in self._shared.catalog.runs(None):
            if any(saved.expired for saved in record.checkpoints.values()):
                with contextlib.suppress(StorageFull, OSError):
                    await self._runs.shelf(self._runs.record(record.id, None)).expire()

    async def _serve_the_queue(self) -> None:
        """Devices mostly come free by falling idle, which is no event."""
        while True:
            await asyncio.sleep(_QUEUE_SECONDS)
            for run in self._runs.living(None):
                if isinstance(run.obstacle, DevicesBusy) and run.record.behind:
                    spec = self._shared.plan(await run.model(), run.options)
                    await self._runs.make_room(spec, run.record.owner, _ABANDONED_SECONDS)
                    if self._policies.make_room(spec):
                        run.wake_if_behind()

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
