"""The training loop of a run that holds devices: it trains stored work, and saves or ends when asked."""

import logging
from abc import ABC, abstractmethod
from functools import partial

from arbor.config.run import RunOptions
from arbor.errors import ArborError, ProcessFailed, as_arbor_error
from arbor.protocol.gathering import gather_or_cancel
from arbor.protocol.tracing import span
from arbor.runs.checkpoints.index import CheckpointIndex
from arbor.runs.checkpoints.saver import CheckpointSaver
from arbor.runs.context import RunContext
from arbor.runs.journal import Journal, ended
from arbor.runs.phases import Event, Lifecycle, Phase
from arbor.runs.publisher import Publisher
from arbor.runs.recovery import Recovery, Task
from arbor.runs.requests import CheckpointRequest, RebuildRequest, Requests, TerminationRequest
from arbor.runs.trainer_lease import TrainerLease
from arbor.sampling.helpers import Helpers
from arbor.sampling.models.model import Model, Weights
from arbor.store.records import Ending

log = logging.getLogger(__name__)


class Learner(ABC):
    """A run's training loop. Each kind of run subclasses it to train its work, and redo it after a crash."""

    def __init__(
        self, journal: Journal, requests: Requests, model: Model, options: RunOptions, context: RunContext
    ) -> None:
        """Acquires workers and a trainer for the run. Raises if the devices or the disk have no room."""
        self._journal, self._requests, self._model, self._options = journal, requests, model, options
        self._folders, self._policies, self._catalog = context.folders, context.policies, context.catalog
        record, planner = journal.record, context.planner
        self._id = record.id
        plan = planner.plan(model.size, options, record.teacher)
        # Only a new run's disk space is checked, since a started run has already used part of what it needs.
        self._folders.require_room(0 if record.started else plan.disk_bytes)
        spec = plan.pool_for(model)
        holder = f"a run of {record.owner}" if record.owner else f"run {record.id}"
        max_staleness = planner.max_staleness(options)
        self.policy = self._policies.open(Weights(model), spec, holder, max_staleness)
        self.policy.step_closed(record.step)
        pool = self.policy.pool
        pool.assignment.add_run(record.id, record.owner)
        try:
            self._trainer = TrainerLease(journal, plan, spec, pool, context.trainers, context.teachers)
        except Exception as error:
            self._policies.release(self.policy, as_arbor_error(error))
            raise
        for warning in plan.warnings:
            journal.warn(warning)
        if pool.spec.engine is not spec.engine:
            journal.warn(f"the {pool.spec.engine.name} engine samples, since its workers were there already")
        if spec.workload.fp32_head and not pool.spec.workload.fp32_head:
            journal.warn("fp32_head holds only in the trainer, since workers without it were there already")
        batches = self._trainer.planned_batches
        journal.set_planned(
            bf16=plan.workload.dtype == "bfloat16",
            max_staleness=max_staleness,
            max_context_length=options.context_within(model.context_length),
            gradient_checkpointing=batches.checkpoints_some_layers,
            micro_batch_tokens=batches.tokens,
        )
        self._recovery = Recovery(journal, self._trainer, self._folders, self._replay)
        in_memory = plan.version_bytes if spec.exclusive and context.publishes_in_memory else 0
        self._publisher = Publisher(journal, self._trainer, self.policy, self._folders, in_memory)
        index = CheckpointIndex(journal, context.database, self._folders, context.limits.snapshots)
        self._saver = CheckpointSaver(
            journal, index, self._trainer, self._folders, model, options, context.save_seconds
        )

    @abstractmethod
    async def _advance(self) -> None:
        """Train and record the run's next step or call, inside `Recovery.retry` in case the trainer dies."""

    @abstractmethod
    async def _replay(self) -> None:
        """Repeat the work done since the last saved state, which the trainer has just loaded."""

    async def _rebuild(self, request: RebuildRequest) -> None:
        """Serve a request that only a GRPO run gets."""
        raise NotImplementedError

    async def work(self, lifecycle: Lifecycle, helpers: Helpers) -> None:
        """Train and save until the run ends, or until it is idle and ready to give up its devices."""
        await gather_or_cancel(
            [self.policy.ready(), self.policy.load_helpers(helpers), self._recovery.catch_up()]
        )
        for warning in self.policy.pool.warnings:
            self._journal.warn(warning)
        await self._recovery.retry(self._publisher.publish_current)
        lifecycle.on(Event.CAUGHT_UP)
        while self._journal.record.live:
            parking = lifecycle.phase is Phase.DRAINING
            if task := self._due_save_or_ending(parking):
                await self._recovery.retry(task)
            elif self._journal.record.has_backlog:
                await self._advance_with_trace_and_profile()
            elif (request := self._requests.rebuild) and not request.done:
                await self._recovery.retry(partial(self._rebuild, request), resets_trainer=True)
            elif parking:
                lifecycle.on(Event.DONE)
                return
            else:
                await self._journal.changes.next()

    def _due_save_or_ending(self, parking: bool) -> Task | None:
        """The save or ending, if any, due before more training. `parking` means devices will be freed."""
        record = self._journal.record
        if self._saver.periodic_is_due():
            return self._saver.save_periodic
        for request in self._requests.checkpoints:
            if not request.done and request.step <= record.policy_version:
                return partial(self._save_requested, request)
        if not record.has_backlog:
            if record.ending:
                return partial(self._end_gracefully, record.ending)
            if (termination := self._requests.termination) and not termination.done:
                return partial(self._terminate, termination)
        if self._saver.state_is_due(self._publisher.last_step_at, parking and not record.has_backlog):
            return self._saver.save_state
        return None

    async def _advance_with_trace_and_profile(self) -> None:
        step = self._journal.record.policy_version + 1
        self._trainer.profiling = profiled = step in self._options.profile_steps
        with span("train", self._journal.next_cause(), run=self._id, step=step):
            await self._advance()
        self._trainer.profiling = False
        if profiled and self._journal.record.policy_version == step:
            await self._write_profile(step)

    async def _write_profile(self, step: int) -> None:
        """A failure to write the profile is only a warning. If the trainer died, the next task recovers."""
        folder = self._folders.profile(self._id, step)
        try:
            async with self._folders.writing(folder, sync=False) as staging:
                await self._trainer.write_profile(staging)
            log.info("Run %s: profiled step %d in %s", self._id, step, folder)
        except (ArborError, OSError) as error:
            self._journal.warn(f"step {step} was not profiled; the server's log has the cause", error)

    async def _save_requested(self, request: CheckpointRequest) -> None:
        request.error = await self._saver.save_named(request.name, request.metadata)
        request.done = True
        self._journal.changes.notify()

    async def _terminate(self, request: TerminationRequest) -> None:
        try:
            ending = Ending("succeeded", saves_final_checkpoint=True, client_error=request.client_error)
            await self._end_gracefully(ending)
        except ProcessFailed:
            raise  # The trainer died, so `Recovery.retry` repeats the termination on a new trainer.
        except ArborError as error:
            request.error = error
        request.done = True
        self._journal.changes.notify()

    async def _end_gracefully(self, ending: Ending) -> None:
        """Save the last weights and end the run: on `terminate`, or when a Tinker session or job ends."""
        if ending.saves_final_checkpoint and (error := await self._saver.save_named("final", {})):
            raise error
        await self._publisher.write_last()
        self._journal.end(ending.state, ending.client_error)

    async def release(self, was_serving: bool, cause: ArborError | None) -> None:
        """Give back the trainer and the workers. After a clean end, the workers keep serving the run."""
        record = self._journal.record
        if was_serving and not record.live and record.keeps_weights and not cause:
            self.policy.freeze(str(ended(record)))
            self._policies.keep(record.id, self.policy)
        else:
            self._policies.release(self.policy, cause or ended(record))
        await self._trainer.release()
        await self._publisher.close()
