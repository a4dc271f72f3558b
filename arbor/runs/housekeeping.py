"""Periodic chores: freeing idle runs' devices, starting runs that wait for devices, deleting old files."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from arbor.errors import DevicesBusy
from arbor.runs.registry import ABANDONED_SECONDS, Registry
from arbor.sampling.models.catalog import Catalog
from arbor.sampling.policies import Policies

log = logging.getLogger(__name__)

_CHECKS_PER_IDLE_TIMEOUT = 10
_QUEUE_SECONDS = 1
_FREQUENT_SECONDS = 5


@contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("Housekeeping failed, and will be tried again")


async def _every(seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        await asyncio.sleep(seconds)
        with _logging_errors():
            await chore()


class Housekeeping:
    def __init__(
        self,
        runs: Registry,
        catalog: Catalog,
        policies: Policies,
        idle_seconds: float,
        frequent_chores: Sequence[Callable[[], Awaitable[None]]],
    ) -> None:
        self._runs, self._catalog, self._policies = runs, catalog, policies
        check_seconds = idle_seconds / _CHECKS_PER_IDLE_TIMEOUT
        chores = [
            _every(check_seconds, partial(self._free_what_is_idle, idle_seconds)),
            _every(check_seconds, self._expire_checkpoints),
            _every(_QUEUE_SECONDS, self._wake_runs_that_wait_for_devices),
            *(_every(_FREQUENT_SECONDS, chore) for chore in frequent_chores),
        ]
        self._tasks = [asyncio.create_task(chore) for chore in chores]

    async def _free_what_is_idle(self, seconds: float) -> None:
        self._policies.unload(self._policies.idle(seconds))
        for run in self._runs.living(None):
            if run.phase.is_parked:
                run.wake_if_needed()  # The error that blocked the run, such as a full disk, may be gone.
            elif run.is_idle(seconds):
                run.start_parking()

    async def _expire_checkpoints(self) -> None:
        for record in self._catalog.runs(None):
            if any(saved.expired for saved in record.checkpoints.values()):
                with _logging_errors():
                    await self._runs.checkpoints(self._runs.record(record.id, None)).expire()

    async def _wake_runs_that_wait_for_devices(self) -> None:
        """Poll for free devices, since nothing announces that the run holding them has fallen idle."""
        for run in self._runs.living(None):
            if isinstance(run.blocked_by, DevicesBusy) and run.record.needs_trainer:
                with _logging_errors():
                    spec = await run.pool_needed()
                    await self._runs.make_room(spec, run.record.owner, ABANDONED_SECONDS)
                    if self._policies.make_room(spec):
                        run.wake_if_needed()

    def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
