"""A live run as its callers see it. It is parked, holding no devices, until one of them needs it."""

import asyncio
import contextvars
import logging
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from arbor.config.run import RunOptions
from arbor.errors import (
    ArborError,
    DevicesBusy,
    InUse,
    NotFound,
    RunEnded,
    ServerStopping,
    StorageFull,
    as_arbor_error,
    copy_of,
)
from arbor.processes.waiting import Activity, race, raise_on_failure
from arbor.protocol.gathering import gather_or_cancel
from arbor.protocol.run_state import PublicState
from arbor.runs.checkpoints.index import CheckpointIndex
from arbor.runs.context import RunContext
from arbor.runs.holder import Holder
from arbor.runs.journal import Journal, ended
from arbor.runs.learner import Learner
from arbor.runs.phases import Event, Lifecycle, Phase
from arbor.runs.planning.planner import Planner
from arbor.runs.recovery import keep_saved_state
from arbor.runs.requests import CheckpointRequest, Request, Requests, TerminationRequest
from arbor.sampling.helpers import Helpers
from arbor.sampling.models.model import Model
from arbor.sampling.policy import Policy
from arbor.sampling.sampler import ServedModel
from arbor.sampling.workers.pool_spec import PoolSpec
from arbor.store.folders import discard
from arbor.store.records import RunRecord

log = logging.getLogger(__name__)


class LiveRun(ABC):
    """A run that has not ended. Each kind of run adds its way to accept work, and its own training loop."""

    def __init__(self, journal: Journal, context: RunContext, model: Model | None) -> None:
        """Without `model`, the base model is looked up when it is first needed."""
        self.id, self.options = journal.record.id, RunOptions.parse(journal.record.options)
        self._checkpoints = CheckpointIndex(
            journal, context.database, context.folders, context.limits.snapshots
        )
        self._journal, self._changes, self._model = journal, journal.changes, model
        self._catalog, self._folders, self._policies = context.catalog, context.folders, context.policies
        self._activity, self._requests = Activity(), Requests()
        # Held while posted work is stored and while a step is closed, so that the two never interleave.
        self._accepting = asyncio.Lock()
        self._terminating = asyncio.Lock()
        self._lifecycle = Lifecycle(self._changes)
        self._learner: Learner | None = None
        self._context = context
        self._helpers: Helpers | None = None
        self.holder = Holder(journal)
        self.wake_if_needed()
        # The task that drives the run. It ends when the run has ended or the server stops, and its devices
        # are free. Its empty context keeps its work out of the trace of the request that started the run.
        self.released = asyncio.create_task(self._live(context), context=contextvars.Context())

    @abstractmethod
    def _new_learner(self, model: Model, context: RunContext) -> Learner: ...

    def _close_files(self) -> None:  # noqa: B027 (most kinds have none)
        """Close the run's own files. It is called in a thread, once the run has ended or the server stops."""

    @property
    def record(self) -> RunRecord:
        return self._journal.record

    @property
    def phase(self) -> Phase:
        return self._lifecycle.phase

    @property
    def blocked_by(self) -> ArborError | None:
        return self._lifecycle.blocked_by

    @property
    def journal(self) -> Journal:
        return self._journal

    @property
    def state(self) -> PublicState:
        # A run with work but no free devices shows as queued, since it starts by itself once some are free.
        if isinstance(self.blocked_by, DevicesBusy) and self.record.needs_trainer:
            return "queued"
        if self.blocked_by and not isinstance(self.blocked_by, DevicesBusy):
            return "blocked"
        if self.record.client_error:
            return "interrupted"
        return "parked" if self.phase.is_parked else self.record.state

    async def model(self) -> Model:
        try:
            return self._model or await self._find_model()
        except ArborError:
            self._wake()  # Trying to start repeats the failed lookup, and puts its error in the run's state.
            raise

    async def _find_model(self) -> Model:
        model = await self._catalog.base_of(self.record)
        self._helpers = await self._context.helpers.of(self.record, model)
        self._model = model
        return model

    async def helpers(self) -> Helpers:
        if not self._helpers:
            await self._find_model()
        assert self._helpers
        return self._helpers

    async def planner(self) -> Planner:
        """A planner that makes room for the run's helpers."""
        return self._context.planner.beside(await self.helpers(), self.options)

    async def pool_needed(self) -> PoolSpec:
        return (await self.planner()).pool_for(await self.model(), self.options, self.record.teacher)

    async def served_model(self) -> ServedModel | None:
        """The model that samples for the run's id. None for a kind of run that cannot be sampled live."""
        return ServedModel(await self.model(), self._policy, self.options)

    @asynccontextmanager
    async def _policy(self) -> AsyncIterator[Policy]:
        with self._activity.using():
            await self._wake_until(lambda: self.phase.serves or not self.record.live)
            if self._learner and self.phase.serves:
                yield self._learner.policy
            else:
                yield self._policies.fixed(self.id, await self._catalog.last_weights(self.record))

    async def started(self) -> None:
        """Returns once the run can sample and train, or raises the cause of its failure."""
        await self._wake_until(lambda: self.record.started or not self.record.live)
        if not self.record.started:
            raise copy_of(self._lifecycle.last_error or ended(self.record))

    async def moved_on(self, version: int) -> None:
        """Returns once a later version is served, or the run is blocked or over. It does not wake the run."""
        await self._changes.until(
            lambda: self.record.policy_version > version or self.blocked_by or self._is_over()
        )

    async def flush(self) -> None:
        """Wait until everything accepted so far is trained and served."""
        async with self._accepting:
            self._journal.close_step()
        accepted = self.record.work_accepted
        await self._wake_until(lambda: self.record.work_done >= accepted)

    async def checkpoint(self, name: str, metadata: dict[str, Any]) -> None:
        """Save the weights as they are after the steps closed so far. A failure leaves the run alive."""
        self._checkpoints.folder(name)  # This raises for an invalid name.
        self._requests.checkpoints.append(request := CheckpointRequest(name, self.record.step, metadata))
        try:
            await self._wait_for(request)
        finally:
            self._requests.checkpoints.remove(request)
        if name not in self.record.checkpoints:
            raise NotFound(f"the checkpoint {name} was saved, and has been deleted since")

    async def terminate(self, client_error: str | None = None) -> None:
        """Train the accepted work, save the checkpoint `final`, and end. On failure, the run lives on."""
        # A termination is not stored on disk, since the client waits for it and asks again after a restart.
        async with self._terminating:
            if request := await self._request_termination(client_error):
                try:
                    await self._wait_for(request)
                finally:
                    self._requests.termination = None
        if self.record.state != "succeeded":
            raise ended(self.record)
        await asyncio.shield(self.released)

    async def _request_termination(self, client_error: str | None) -> Request | None:
        async with self._accepting:
            if self.record.live:
                self._journal.close_step()
                self._requests.termination = TerminationRequest(client_error)
        return self._requests.termination

    async def _wait_for(self, request: Request) -> None:
        self._changes.notify()
        await self._wake_until(lambda: request.done)
        if request.error:
            raise request.error

    async def cancel(self, client_error: str | None = None) -> None:
        self._journal.end("cancelled", client_error)
        # A reboot loses weights that were only in shared memory, so the saved state is kept in their place.
        if self.record.keeps_weights and not self._folders.has_last_version(self.record):
            keep_saved_state(self._journal, self._folders)
        await asyncio.shield(self.released)

    def wake_if_needed(self) -> None:
        if self.record.needs_trainer:
            self._wake()

    def is_idle(self, seconds: float) -> bool:
        return self._activity.idle(seconds) and not self.record.needs_trainer

    def start_parking(self) -> None:
        """Have the run save its state and free its devices, unless a caller needs it first."""
        if self.phase is Phase.SERVING:
            log.info("Parking run %s, which nobody is using", self.id)
            self._lifecycle.on(Event.IDLE)

    async def park(self, idle_seconds: float) -> None:
        """Park the run if it is idle, and wait until it has freed its devices or is in use again."""
        await self._changes.until(lambda: self.phase not in (Phase.WAKING, Phase.LOADING))
        if self.is_idle(idle_seconds):
            self.start_parking()
        in_use = Phase.WAKING, Phase.LOADING, Phase.SERVING
        await self._changes.until(lambda: not self._learner or self.phase in in_use)

    async def save_state(self) -> None:
        """Train what is left and park, so that no step so far will ever be replayed."""
        if self.record.has_backlog or self.record.unsaved_steps:
            await self._wake_until(lambda: self.phase.serves and not self.record.has_backlog)
            await self.park(0)
        if self.record.has_backlog or self.record.unsaved_steps:
            raise InUse(f"run {self.id} could not save its state, since it is in use or the disk is full")

    async def close(self) -> None:
        """Free the devices at once. The run stays live on disk, to be taken up again."""
        self._lifecycle.on(Event.SERVER_STOPS)
        await self.released
        async with self._accepting:  # Work that is being stored must be in the record that is taken up.
            self._journal.is_closed = True

    def _require_not_ending(self) -> None:
        if self.record.ending or self._requests.termination:
            raise ended(self.record)

    def _wake(self) -> None:
        if self._learner:
            self._learner.policy.step_closed(self.record.step)
        self._lifecycle.on(Event.NEEDED)

    async def _wake_until(self, condition: Callable[[], object]) -> None:
        """Wake the run and wait for `condition`. Raises if the run fails, ends or is stopped first."""
        lifecycle = self._lifecycle
        earlier_error = lifecycle.last_error
        with self._activity.using():
            self._wake()
            await self._changes.until(
                lambda: condition() or self._is_over() or lifecycle.last_error is not earlier_error
            )
        if condition():
            return
        if self.phase is Phase.STOPPED:
            raise ServerStopping("the server is stopping")
        raise (
            copy_of(lifecycle.last_error) if lifecycle.last_error and self.record.live else ended(self.record)
        )

    def _is_over(self) -> bool:
        return self.phase is Phase.STOPPED or not self.record.live

    async def _live(self, context: RunContext) -> None:
        while not self._is_over():
            await discard(*self._folders.leftovers(self.record))
            await self._changes.until(lambda: self.phase is Phase.WAKING or self._is_over())
            await self._stay_awake(context)
        self.holder.close()
        await asyncio.to_thread(self._close_files)
        await discard(*self._folders.leftovers(self.record))
        if not self.record.live:
            self._lifecycle.on(Event.ENDED)
            with suppress(StorageFull, OSError):
                await self._checkpoints.expire()
            ending = str(ended(self.record)).replace("run", "Run", 1)
            log.log(logging.ERROR if self.record.error else logging.INFO, "%s", ending)

    async def _stay_awake(self, context: RunContext) -> None:
        """Take devices, work until there is a reason to stop, and give the devices back."""
        cause = None
        try:
            # Look the model up again, since its files may have changed while the run held no devices.
            finding = gather_or_cancel([self._find_model(), context.teachers.folders_of(self.record)])
            await race(finding, self._changes.until(self._is_over))
            if not self._is_over():
                model, helpers, planner = await self.model(), await self.helpers(), await self.planner()
                sharing = self._policies.share_with_alias(await self.pool_needed())
                await race(sharing, self._changes.until(self._is_over))
            if not self._is_over():
                self._learner = learner = self._new_learner(model, replace(context, planner=planner))
                self._lifecycle.on(Event.GOT_DEVICES)
                context.on_wake(self._journal, self._lifecycle, self.options, model)
                workers_fail = raise_on_failure(learner.policy.pool.failure)
                await race(
                    learner.work(self._lifecycle, helpers), workers_fail, self._changes.until(self._is_over)
                )
        except Exception as error:
            if not isinstance(error, ArborError):
                log.exception("Run %s", self.id)
            self._handle_failure(cause := as_arbor_error(error))
        if self._learner:
            was_serving = self.phase.serves
            self._lifecycle.on(Event.DONE)
            await self._learner.release(was_serving, cause)
            self._learner = None
            self._lifecycle.on(Event.RELEASED)
            self._changes.notify()  # Wake callers of `park`, which wait for `_learner` to be None.

    def _handle_failure(self, cause: ArborError) -> None:
        """Leave the run blocked if waiting can help, and otherwise end it."""
        is_new = str(cause) != str(self._lifecycle.last_error)
        self._lifecycle.fail(cause)
        if self.record.started:
            # With no `_learner` yet, the failure was in getting the model or devices, which can be retried.
            can_wait = not self._learner or cause.parks_run
        else:
            can_wait = self.record.queues_to_start and isinstance(cause, DevicesBusy | StorageFull)
        if not can_wait:
            with suppress(RunEnded, StorageFull):
                self._journal.end("failed", error=str(cause))
                keep_saved_state(self._journal, self._folders)
        if self.record.live and is_new:
            log.warning("Run %s is parked, because %s", self.id, cause)
