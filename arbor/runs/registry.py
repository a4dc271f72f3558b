"""All of a server's runs: starting them, finding them, and stopping them. A user reaches only their own."""

import asyncio
import dataclasses
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from weakref import WeakValueDictionary

from msgspec.structs import replace

from arbor.config.run import RunOptions
from arbor.errors import InUse, InvalidInput, NotFound
from arbor.processes.waiting import uninterrupted
from arbor.runs.checkpoints.index import CheckpointIndex
from arbor.runs.checkpoints.starting_weights import (
    StartingWeights,
    find_starting_weights,
    require_same_weights,
)
from arbor.runs.context import RunContext
from arbor.runs.creation import NewRun
from arbor.runs.deletion import Deleter
from arbor.runs.journal import Journal, ended
from arbor.runs.live_kinds import LIVE_RUNS
from arbor.runs.run import LiveRun
from arbor.runs.steering import Steering, steering_for
from arbor.sampling.models.model import Folder, Model
from arbor.sampling.workers.pool_spec import PoolSpec
from arbor.store.folders import discard
from arbor.store.records import KeptHelper, RunRecord

log = logging.getLogger(__name__)

# How long a run must be idle before others that wait take its devices. Its script may only be busy scoring.
ABANDONED_SECONDS = 300


class Registry:
    def __init__(self, context: RunContext) -> None:
        """Takes up the runs that the last server left live."""
        self._context, self._database, self._folders = context, context.database, context.folders
        self._catalog, self._planner, self._policies = context.catalog, context.planner, context.policies
        self._teachers, self._max_snapshots = context.teachers, context.limits.snapshots
        self._helpers = context.helpers
        self._deleter = Deleter(self._database, self._folders, self._policies.unload_under)
        # The live runs, oldest first. An ended run stays here until it has released its devices.
        self._runs: dict[str, LiveRun] = {}
        # The models that runs are being created from, which must not be deleted meanwhile.
        self._starting_from: list[str] = []
        self._displacing = asyncio.Lock()
        self._naming: WeakValueDictionary[tuple[str | None, str | None], asyncio.Lock] = WeakValueDictionary()
        for record in reversed(list(self._catalog.runs(None))):
            if record.state == "starting" and not record.queues_to_start:
                journal = Journal(record, self._database)
                journal.end("failed", error="the server stopped while it was starting")
                self._add(journal.record)  # The failed run is added only so that it deletes its folders.
            elif record.live:
                log.info("Run %s goes on from step %d", record.id, record.policy_version)
                self._add(record)

    def _add(self, record: RunRecord, model: Model | None = None) -> LiveRun:
        run = self._runs[record.id] = LIVE_RUNS[type(record)](record, self._context, model)
        # A run that was closed while live stays listed, until it is taken up anew or the server has stopped.
        run.released.add_done_callback(lambda _: run.record.live or self._runs.pop(run.id))
        return run

    async def start(self, new: NewRun) -> LiveRun:
        """Start a run, and wait until it can sample and train. A fine-tuning job returns once stored."""
        run = self._repeat_of(new) or await (self._by_name(new, new.name) if new.name else self._create(new))
        if not new.record_type.queues_to_start:
            await run.started()
            await run.holder.claim(new.holder)
        return run

    def _repeat_of(self, new: NewRun) -> LiveRun | None:
        same = (run for run in self.living(new.user) if run.record.retry_key == new.retry_key)
        return next(same, None) if new.retry_key else None

    async def _by_name(self, new: NewRun, name: str) -> LiveRun:
        """Go on with the user's run of this name, even a terminated one, or else start a new run."""
        async with self._name_lock(new.user, name):
            if not (record := self._catalog.named_run(name, new.user)):
                if self._database.aliases.named(name, new.user):
                    raise InvalidInput(f"the name {name!r} is an alias's; choose another for the run")
                return await self._create(new)
            if not record.live:
                self._require_can_go_on(record)
            await require_same_weights(record, new.model, new.user, self._catalog, self._folders)
            model = await self._catalog.base_of(record)
            steering = steering_for(new, record, model)
            teacher = record.teacher
            if steering.replaces_teacher_of(record):
                teacher = await self._teachers.describe(model, steering.options, new.user)
            if "helpers" in steering.changed:
                helpers = await self._helpers.find(model, steering.options, new.user)
            else:
                helpers = await self._helpers.of(record, model)
            # Options that do not fit are refused while the run is as it was.
            spec = self._planner.beside(helpers, steering.options).pool_for(model, steering.options, teacher)
            record = self.record(record.id, new.user)
            if not record.live and (ending := self._runs.get(record.id)):
                await asyncio.shield(ending.released)
            run = (
                self._runs[record.id]
                if record.live
                else await self._reopen(self.record(record.id, new.user), spec)
            )
            await run.holder.claim(new.holder)
            return await uninterrupted(self._steer(run, steering_for(new, run.record, model), model))

    async def _steer(self, run: LiveRun, steering: Steering, model: Model) -> LiveRun:
        """Store what has changed. Other run options need another plan, so the run is then taken up anew."""
        fields, options = dict(steering.fields), steering.options
        if steering.needs_saved_state:
            await run.save_state()
            fields |= {"good_step": None, "fallback_step": None}
        if steering.replaces_teacher_of(run.record):
            # The run has no teacher while the files are replaced, in case the server dies meanwhile.
            asked = {name: value for name, value in run.record.asked.items() if name != "teacher"}
            had_teacher, without = run.record.teacher, run.record.options | {"teacher": None}
            run.journal.steer({"teacher": None, "options": without, "asked": asked}, {})
            await discard(*[self._folders.teacher(run.id)] if had_teacher else [])
            if options.has_teacher:
                fields["teacher"] = await self._teachers.keep(run.id, model, options, run.record.owner)
        replaced: list[KeptHelper] = []
        if "helpers" in steering.changed:
            replaced = run.record.helpers
            fields["helpers"] = await self._helpers.keep(run.id, model, options, run.record.owner)
        run.journal.steer(fields | {"verdict": None}, steering.changed | steering.changed_in_loop)
        if not steering.changed:
            return run
        await run.close()
        run = self._add(run.record, model)
        await self._helpers.discard(run.id, replaced)
        await self.make_room(await run.pool_needed(), run.record.owner)
        return run

    def _name_lock(self, user: str | None, name: str | None) -> asyncio.Lock:
        return self._naming.setdefault((user, name), asyncio.Lock())

    def _require_can_go_on(self, record: RunRecord) -> None:
        if record.state != "succeeded" or "final" not in record.checkpoints:
            why = (
                f"run {record.id} has lost its checkpoint final"
                if record.state == "succeeded"
                else ended(record)
            )
            raise InvalidInput(
                f"the name {record.name!r} is taken, and {why}; delete that run, or choose another name"
            )
        for name in ("final", "best"):  # `best` is the checkpoint that `arbor.train` keeps.
            if other := self.checkpoints(record).built_on(name):
                raise InUse(
                    f"{other} is built on the checkpoint {name}, which going on would replace; "
                    "delete that, or start from the checkpoint under another name"
                )

    async def _reopen(self, record: RunRecord, spec: PoolSpec) -> LiveRun:
        """Make a terminated run live again, recovering from its checkpoint `final`."""
        self._require_can_go_on(record)
        model, options = await self._catalog.base_of(record), RunOptions.parse(record.options)
        await self._teachers.folders_of(record)
        final = Folder.at(self._folders.checkpoint(record.id, "final"))
        start = StartingWeights(model, options.model_copy(update={"resume": True}), final)
        await start.copy_for(record.id, self._folders, record.policy_version)
        self._policies.unload([record.id])
        await self.make_room(spec, record.owner)
        record = self.record(record.id, record.owner)  # Reread it: an evaluation may have been added.
        record = replace(record, state="running", ended_at=None, client_error=None)
        record = replace(record, saved_step=record.policy_version, good_step=None, fallback_step=None)
        self._database.save_run(record)
        log.info("Run %s goes on from step %d", record.id, record.policy_version)
        return self._add(record, model)

    async def _create(self, new: NewRun) -> LiveRun:
        self._starting_from.append(new.model)
        try:
            return await self._prepare_and_store(new)
        finally:
            self._starting_from.remove(new.model)

    async def _prepare_and_store(self, new: NewRun) -> LiveRun:
        if new.id and self._catalog.run(new.id, None):
            raise InvalidInput(f"the run {new.id} exists already")
        start = await find_starting_weights(
            new.model, new.layers, new.rates, new.user, self._catalog, self._folders
        )
        teacher = await self._teachers.describe(start.model, start.options, new.user)
        planner = self._planner.beside(
            await self._helpers.find(start.model, start.options, new.user), start.options
        )
        if not start.checkpoint:
            options, warnings = planner.with_served_targets(start.model.size, start.options, teacher)
            start = dataclasses.replace(start, options=options, warnings=start.warnings + warnings)
        spec = planner.pool_for(start.model, start.options, teacher)
        if not new.record_type.queues_to_start:
            await self.make_room(spec, new.user)
            self._policies.require_room(spec)
        record = await new.prepare(start, self._planner.layout.ranks, self._folders)
        try:
            await start.copy_for(record.id, self._folders)
            if teacher:
                teacher = await self._teachers.keep(record.id, start.model, start.options, new.user)
            elif record.reads_hints_with_its_checkpoint:
                await self._teachers.keep_checkpoint(record.id)
            helpers = await self._helpers.keep(record.id, start.model, start.options, new.user)
            # A retry of this request may have created the run while this call was preparing it.
            if repeated := self._repeat_of(new):
                return repeated
            self._database.save_run(record := replace(record, teacher=teacher, helpers=helpers))
        finally:
            if not self._database.run(record.id):
                await discard(*self._folders.leftovers(replace(record, state="cancelled", teacher=teacher)))
        log.info("Run %s is new%s", record.id, f", for {record.owner}" if record.owner else "")
        for warning in record.warnings:
            log.warning("Run %s: %s", record.id, warning)
        return self._add(record, start.model)

    async def make_room(self, spec: PoolSpec, user: str | None, idle_seconds: float = 0) -> None:
        await self.park_idle(spec, user, idle_seconds)
        await self._policies.share_with_alias(spec)

    async def park_idle(self, spec: PoolSpec, user: str | None, idle_seconds: float = 0) -> None:
        """Free the devices of the user's idle runs, such as a killed script's, until `spec` has room."""
        for run in self.living(user):
            if run.is_idle(idle_seconds) and not self._policies.make_room(spec):
                await run.park(idle_seconds)

    @asynccontextmanager
    async def displacing(self, run_id: str | None, spec: PoolSpec) -> AsyncIterator[None]:
        """If `spec` has no room, take this run's devices even if it is busy, for the block to use.

        The run is then taken up anew, as after a restart, and waits for devices.
        """
        async with self._displacing:
            run = self._runs.get(run_id or "")
            holds_devices = run and run.record.live and not run.phase.is_parked
            # A script that is resuming the run by its name may be taking it up anew too.
            lock = self._name_lock(run.record.owner, run.record.name or run.id) if run else None
            if not (run and lock and holds_devices) or lock.locked() or self._policies.make_room(spec):
                yield
                return
            async with lock:
                try:
                    await uninterrupted(run.close())
                    yield
                finally:
                    if run.record.live:
                        self._add(run.record)

    def max_staleness(self, run: LiveRun) -> int:
        return self._planner.max_staleness(run.options)

    def living(self, user: str | None) -> list[LiveRun]:
        """The user's live runs, oldest first."""
        return [run for run in self._runs.values() if run.record.live and run.record.visible_to(user)]

    def find(self, run_id: str, user: str | None) -> LiveRun | None:
        run = self._runs.get(run_id)
        return run if run and run.record.visible_to(user) else None

    def record(self, run_id: str, user: str | None) -> RunRecord:
        """The record of one of the user's runs, live or ended."""
        run = self.find(run_id, user)
        if not (record := run.record if run else self._catalog.run(run_id, user)):
            raise NotFound(f"there is no run {run_id!r}")
        return record

    def live(self, record: RunRecord) -> LiveRun:
        if not record.live:
            raise ended(record)
        return self._runs[record.id]

    def controlled(self, record: RunRecord) -> LiveRun:
        """The live run, if clients may feed and stop it. A fine-tuning job is refused."""
        record.require_client_control()
        return self.live(record)

    def checkpoints(self, record: RunRecord) -> CheckpointIndex:
        return CheckpointIndex(self.journal(record), self._database, self._folders, self._max_snapshots)

    def journal(self, record: RunRecord) -> Journal:
        """The writer of the run's record. An ended run's is temporary, and stale after the next await."""
        return self._runs[record.id].journal if record.id in self._runs else Journal(record, self._database)

    async def delete(self, record: RunRecord) -> None:
        async with self._undisturbed(record) as current:
            await self._deleter.delete_run(current)
        self._policies.unload([record.id])

    async def delete_checkpoint(self, record: RunRecord, name: str) -> None:
        async with self._undisturbed(record) as current:
            await self._deleter.delete_checkpoint(current, self.checkpoints(current), name)

    @asynccontextmanager
    async def _undisturbed(self, record: RunRecord) -> AsyncIterator[RunRecord]:
        """Gives the run's record when deleting is safe: no run is ending, reopening or copying it."""
        async with self._name_lock(record.owner, record.name):
            if (ending := self._runs.get(record.id)) and not ending.record.live:
                await asyncio.shield(ending.released)
            # A checkpoint's folder and its tinker:// path both hold its run's id.
            if any(record.id in model or record.name == model for model in self._starting_from):
                raise InUse(f"a new run is starting from run {record.id}; try again when it has")
            yield self.record(record.id, record.owner)

    async def close(self) -> None:
        await asyncio.gather(*(run.close() for run in self._runs.values()))
