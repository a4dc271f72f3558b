"""A live run as its callers see it. It is parked, holding no devices, until one of them needs it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any, ClassVar

from arbor.config.run import RunOptions
from arbor.errors import (
    ArborError,
    DevicesBusy,
    RunEnded,
    ServerStopping,
    StorageFull,
    as_arbor_error,
    copy_of,
)
from arbor.processes.waiting import Activity, first, raising
from arbor.runs.checkpoints import CheckpointRequest, fail_keeping_state
from arbor.runs.facilities import Facilities
from arbor.runs.journal import Journal, ended
from arbor.runs.learner import Demands, Learner
from arbor.runs.shelf import Shelf
from arbor.sampling.models import Model
from arbor.sampling.policy import Policy
from arbor.store.folders import discard
from arbor.store.records import RunRecord

log = logging.getLogger(__name__)


class Run:
    """Each kind adds its way of taking work, and the learner that does it."""

    _learner_class: ClassVar[type[Learner]]

    def __init__(self, record: RunRecord, shared: Facilities, model: Model | None = None) -> None:
        self.id, self.options = record.id, RunOptions.parse(record.options)
        self.activity = Activity()
        # Why it could not stay awake, until it next tries.
        self.obstacle: ArborError | None = None
        self._shared, self._database, self._model = shared, shared.storage.database, model
        self._journal = Journal(record, self._database)
        self._changes = self._journal.changes
        self.shelf = Shelf(self._journal, shared.storage)
        self._demands = Demands(awake=record.behind)
        self._learner: Learner | None = None
        # The latest cause for which it stopped working. Those who waited through it are told.
        self._setback: ArborError | None = None
        self._terminating = self._closing = False
        self.released = asyncio.create_task(self._live())

    @property
    def record(self) -> RunRecord:
        return self._journal.record

    @property
    def parked(self) -> bool:
        return not self._demands.awake and not self._learner

    async def model(self) -> Model:
        self._model = self._model or await self._shared.catalog.base_of(self.record)
        return self._model

    async def started(self) -> None:
        """Returns once it can sample and train, or raises the cause itself."""
        await self._wake_until(lambda: self.record.started or not self.record.live)
        if not self.record.started:
            raise copy_of(self._setback or ended(self.record))

    @asynccontextmanager
    async def policy(self) -> AsyncIterator[Policy]:
        with self.activity.using():
            await self._wake_until(lambda: self._serving or not self.record.live)
            if self._learner and self._serving:
                yield self._learner.policy
            else:
                yield self._shared.policies.fixed(
                    self.id, await self._shared.catalog.last_weights(self.record)
                )

    @property
    def _serving(self) -> bool:
        return self._learner is not None and self._learner.serving

    async def flush(self) -> None:
        """Wait until everything accepted so far is trained and served."""
        self._journal.close_step()
        step, number = self.record.step, self.record.instructed
        await self._wake_until(lambda: self.record.policy_version >= step and self.record.answered >= number)

    async def checkpoint(self, name: str, metadata: dict[str, Any]) -> None:
        """Save the weights as they are after the steps closed so far. A failure leaves the run alive."""
        self.shelf.folder(name)  # Refuses a bad name.
        self._demands.checkpoints.append(request := CheckpointRequest(name, self.record.step, metadata))
        self._changes.notify()
        try:
            await self._wake_until(lambda: request.done)
        finally:
            self._demands.checkpoints.remove(request)
        if request.error:
            raise request.error

    async def terminate(self) -> None:
        await self._changes.until(lambda: not self._terminating)
        if self.record.live:
            self._terminating = True
            try:
                await self.flush()
                await self.checkpoint("final", {})
                self._journal.update(state="succeeded")
            finally:
                self._terminating = False
                self._changes.notify()
        if self.record.state != "succeeded":
            raise ended(self.record)
        await asyncio.shield(self.released)

    async def cancel(self) -> None:
        self._journal.update(state="cancelled")
        await asyncio.shield(self.released)

    def let_park(self) -> None:
        """It trains what is closed, saves, and frees its devices. A call in the meantime keeps it awake."""
        if self._demands.awake:
            log.info("Parking run %s, which nobody is using", self.id)
            self._demands.awake = False
            self._changes.notify()

    def wake_if_behind(self) -> None:
        if self.record.behind:
            self._wake()

    async def park(self) -> None:
        self.let_park()
        await self._changes.until(lambda: self.parked or self._demands.awake)

    async def close(self) -> None:
        """Free the devices at once. The run stays live on disk, for the next server."""
        self._closing = True
        self._changes.notify()
        await self.released

    def _wake(self) -> None:
        if self._learner:
            self._learner.policy.step_closed(self.record.step)
        if not self._demands.awake:
            self._demands.awake, self.obstacle = True, None
            self._changes.notify()

    async def _wake_until(self, condition: Callable[[], object]) -> None:
        """Every task has a deadline and a few tries, so this wait is bounded too."""
        before = self._setback
        with self.activity.using():
            self._wake()
            await self._changes.until(lambda: condition() or self._over() or self._setback is not before)
        if condition():
            return
        if self._closing:
            raise ServerStopping("the server is stopping")
        raise copy_of(self._setback) if self._setback and self.record.live else ended(self.record)

    def _over(self) -> bool:
        return self._closing or not self.record.live

    async def _live(self) -> None:
        while True:
            await discard(*self._shared.storage.folders.leftovers(self.record))
            if self._over():
                break
            await self._changes.until(lambda: self._demands.awake or self._over())
            await self._stay_awake()
        if not self.record.live:
            with suppress(StorageFull, OSError):
                await self.shelf.expire()
            ending = str(ended(self.record)).replace("run", "Run", 1)
            log.log(logging.ERROR if self.record.error else logging.INFO, "%s", ending)

    async def _stay_awake(self) -> None:
        cause = None
        try:
            await first(self.model(), self._changes.until(self._over))
            if not self._over():
                (model := await self.model()).require_revision(self.record.revision)
                self._learner = self._learner_class(
                    self._journal, self._demands, model, self.options, self._shared
                )
                self._shared.trackers.follow(self._journal, self.options, model, lambda: self.parked)
                broken = raising(self._learner.policy.pool.failure)
                await first(self._learner.work(), broken, self._changes.until(self._over))
        except Exception as error:
            if not isinstance(error, ArborError):
                log.exception("Run %s", self.id)
            self._suffer(cause := as_arbor_error(error))
        if learner := self._learner:
            await learner.release(cause)
            self._learner = None
            self._changes.notify()

    def _suffer(self, cause: ArborError) -> None:
        """What stands in a run's way from outside parks it. What goes wrong within it ends it."""
        self._demands.awake, is_new = False, str(cause) != str(self._setback)
        self._setback = self.obstacle = cause
        self._changes.notify()
        if self.record.started:
            waits = not self._learner or isinstance(cause, StorageFull)
        else:  # Only a job has nobody waiting for its start.
            waits = self.record.job is not None and isinstance(cause, DevicesBusy | StorageFull)
        if not waits:
            with suppress(RunEnded, StorageFull):
                fail_keeping_state(self._journal, self._shared.storage, cause)
        if self.record.live and is_new:
            log.warning("Run %s is parked, because %s", self.id, cause)
