"""All of a server's runs, and what answers to a model's name. A user reaches only their own."""

import asyncio
import contextlib
import logging
import time

from msgspec.structs import replace

from arbor.errors import InvalidInput, NotFound
from arbor.runs.creation import NewRun, prepare
from arbor.runs.facilities import Facilities
from arbor.runs.grpo_run import GrpoRun, PostedGroup, Receipt, repeat_of
from arbor.runs.instructed_run import InstructedRun
from arbor.runs.job_run import JobRun
from arbor.runs.journal import Journal, ended
from arbor.runs.origins import find_origin
from arbor.runs.run import Run
from arbor.runs.shelf import Shelf
from arbor.sampling.engines import PoolSpec
from arbor.sampling.models import Model, Weights
from arbor.sampling.policies import Key
from arbor.sampling.sampler import Source
from arbor.store.folders import discard
from arbor.store.records import Kind, RunRecord

log = logging.getLogger(__name__)

_KINDS: dict[Kind, type[Run]] = {
    "grpo": GrpoRun,
    "instructed": InstructedRun,
    "supervised": JobRun,
    "dpo": JobRun,
}


class Runs:
    def __init__(self, shared: Facilities) -> None:
        self._shared, self._catalog, self._policies = shared, shared.catalog, shared.policies
        # Oldest first.
        self._live: dict[str, Run] = {}
        for record in reversed(list(self._catalog.runs(None))):
            if record.state == "starting" and not record.job:
                error = "the server stopped while it was starting"
                record = replace(record, state="failed", error=error, ended_at=time.time())
                shared.storage.database.save_run(record)
                self._add(record)  # It only clears its folders away.
            elif record.live:
                log.info("Run %s goes on from step %d", record.id, record.policy_version)
                self._add(record)

    def _add(self, record: RunRecord, model: Model | None = None) -> Run:
        run = self._live[record.id] = _KINDS[record.kind](record, self._shared, model)
        run.released.add_done_callback(lambda _: self._live.pop(run.id))
        return run

    async def start(self, new: NewRun) -> Run:
        """Returns once the run can sample and train. A job need only be on disk, and waits for devices."""
        run = self._repeat_of(new) or await self._create(new)
        if not new.order:
            await run.started()
        return run

    def _repeat_of(self, new: NewRun) -> Run | None:
        same = (run for run in self.living(new.user) if run.record.retry_key == new.retry_key)
        return next(same, None) if new.retry_key else None

    def living(self, user: str | None) -> list[Run]:
        return [run for run in self._live.values() if run.record.live and run.record.visible_to(user)]

    async def _create(self, new: NewRun) -> Run:
        if new.id and self._catalog.run(new.id, None):
            raise InvalidInput(f"the run {new.id} exists already")
        origin = await find_origin(new.model, new.options, new.user, self._shared)
        spec = self._shared.plan(origin.model, origin.options)
        if not new.order:
            await self.make_room(spec, new.user)
            self._policies.require_room(spec)
        record = await prepare(new, origin, self._shared)
        if repeated := self._repeat_of(new):
            if repeated.id != record.id:
                await discard(*self._shared.storage.folders.leftovers(replace(record, state="cancelled")))
            return repeated
        self._shared.storage.database.save_run(record)
        log.info("Run %s is new%s", record.id, f", for {record.owner}" if record.owner else "")
        for warning in record.warnings:
            log.warning("Run %s: %s", record.id, warning)
        return self._add(record, origin.model)

    async def make_room(self, spec: PoolSpec, user: str | None, idle_seconds: float = 0) -> None:
        """A script that was interrupted leaves a run behind, which must not block its next try."""
        for run in self.living(user):
            idle = run.activity.idle(idle_seconds) and not run.record.behind
            if idle and not self._policies.make_room(spec):
                await run.park()

    def record(self, job_id: str | None, user: str | None) -> RunRecord:
        """Without an id, that of the user's newest GRPO run that did not fail to start."""
        if job_id is None:
            runs = (run for run in self._catalog.runs(user) if run.kind == "grpo")
            if not (newest := next((run for run in runs if run.started or run.live), None)):
                raise NotFound("there is no run yet; call initialize first")
            return newest
        record = self._live[job_id].record if job_id in self._live else self._catalog.run(job_id, user)
        if record is None or not record.visible_to(user):
            raise NotFound(f"there is no run {job_id!r}")
        return record

    def live(self, record: RunRecord) -> Run:
        if not record.live:
            raise ended(record)
        return self._live[record.id]

    async def accept(self, record: RunRecord, posted: PostedGroup) -> Receipt:
        """A repeat is told that it was accepted, even after the run's end."""
        if repeat := repeat_of(self._shared.storage.database, record.id, posted.retry_keys):
            return repeat
        if not isinstance(run := self.driven(record), GrpoRun):
            raise InvalidInput(f"run {record.id} is driven through the Tinker API, and takes no groups")
        return await run.accept(posted)

    def instructed(self, record: RunRecord) -> InstructedRun:
        if not isinstance(run := self.driven(record), InstructedRun):
            raise InvalidInput(f"run {record.id} is a GRPO run, which the Tinker API cannot drive")
        return run

    def driven(self, record: RunRecord) -> Run:
        """A live run that takes its work from a client."""
        if record.job:
            raise InvalidInput(
                f"run {record.id} is a fine-tuning job, which can only be watched or cancelled"
            )
        return self.live(record)

    def of_client(self, prefix: str, user: str | None) -> list[InstructedRun]:
        """The live ones among those whose ids a client has chosen to begin with this."""
        return [
            run for run in self.living(user) if isinstance(run, InstructedRun) and run.id.startswith(prefix)
        ]

    def shelf(self, record: RunRecord) -> Shelf:
        if record.id in self._live:
            return self._live[record.id].shelf
        return Shelf(Journal(record, self._shared.storage.database), self._shared.storage)

    async def source(self, name: str, user: str | None, frozen: bool = False) -> Source:
        """Until a GRPO run's first step, it also answers to its base model's name."""
        if (run := self._live.get(name)) and run.record.visible_to(user) and not run.record.job:
            keep = run.keep_samples if isinstance(run, GrpoRun) else None
            return Source(await run.model(), run.policy, run.options, keep)
        key, weights = await self._fixed(name, user)
        for run in reversed([] if frozen else self.living(user)):
            untrained = not run.parked and run.record.step == 0 and run.record.saved_step is None
            if isinstance(run, GrpoRun) and untrained and key == Weights(await run.model()):
                return Source(weights.model, run.policy, keep=run.keep_samples)
        return Source(weights.model, lambda: contextlib.nullcontext(self._policies.fixed(key, weights)))

    async def _fixed(self, name: str, user: str | None) -> tuple[Key, Weights]:
        if record := self._catalog.run(name, user):
            return name, await self._catalog.last_weights(record)
        weights = await self._catalog.find(name, user)
        return weights, weights

    async def unload(self, name: str | None, user: str | None) -> int:
        """Unload the fixed weights of this name, or all of them, unless in use. Returns how many."""
        keys = list(self._policies.idle())
        if name is not None:
            only, _ = await self._fixed(name, user)
            keys = [only] if only in self._policies.idle() else []
        elif user is not None:
            keys = [key for key in keys if isinstance(key, str) and self._catalog.run(key, user)]
        self._policies.unload(keys)
        return len(keys)

    async def close(self) -> None:
        await asyncio.gather(*(run.close() for run in self._live.values()))
