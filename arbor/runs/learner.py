"""A run while it is awake: it holds workers and a trainer, and does whatever its record lacks.

The next task follows from the record alone, so recovery is no separate path: a new trainer loads the
saved state and replays the stored work until it has caught up with the record.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import ClassVar

from arbor.config.run import RunOptions
from arbor.errors import ArborError, as_arbor_error
from arbor.processes.waiting import together
from arbor.protocol.messages import Create, Drop, Item, Load, Lora, Operation, Publish, Result, Save
from arbor.runs.checkpoints import CheckpointRequest, Saver
from arbor.runs.facilities import Facilities
from arbor.runs.journal import Journal, ended
from arbor.runs.metrics import headline
from arbor.sampling.models import Model, Weights

log = logging.getLogger(__name__)

TRIES = 3

Task = Callable[[], Awaitable[None]]


@dataclass
class Demands:
    """What callers want beyond the record. It need not survive a crash, since they would ask again."""

    awake: bool = False
    checkpoints: list[CheckpointRequest] = field(default_factory=list)


class Learner(ABC):
    _checkpoints_hold_optimizer: ClassVar[bool] = True

    def __init__(
        self, journal: Journal, demands: Demands, model: Model, options: RunOptions, shared: Facilities
    ) -> None:
        self._journal, self._demands, self._options, self._shared = journal, demands, options, shared
        self._id, self._folders = journal.record.id, shared.storage.folders
        self._folders.require_room()
        self._spec = shared.plan(model, options)
        self._micro_batch_tokens = options.micro_batch_tokens
        checkpoint = partial(self._save, optimizer=self._checkpoints_hold_optimizer)
        self._saver = Saver(journal, options, shared, self._save, checkpoint)
        self._step_began = time.monotonic()
        # Whether the trainer, and whether the workers, hold the record's version.
        self._caught_up = self.serving = False
        holder = f"a run of {owner}" if (owner := journal.record.owner) else f"run {self._id}"
        self.policy = shared.policies.open(Weights(model), self._spec, holder, shared.max_staleness(options))
        self.policy.step_closed(journal.record.step)
        self.policy.pool.purpose.runs.add(self._id)
        self._trainer = shared.trainers.acquire(self._spec, self._id)

    @abstractmethod
    async def _advance(self) -> None:
        """Do and record the next piece of the work that the record is behind with."""

    @abstractmethod
    async def _replay(self) -> None:
        """Bring a trainer that holds the saved state to where the record is."""

    async def work(self) -> None:
        """Returns when the run is no longer wanted awake, and all is trained and saved."""
        await together([self.policy.ready(), self._persist(self._catch_up)])
        await self._persist(self._serve)
        while True:
            await self._journal.changes.until(lambda: self._next_task() or not self._demands.awake)
            if not (task := self._next_task()):
                self.serving = False
                return
            await task()

    async def release(self, cause: ArborError | None) -> None:
        """The workers of a run that has ended well go on serving its last version."""
        record, policies = self._journal.record, self._shared.policies
        if self.serving and not record.live and record.keeps_weights and not cause:
            self.policy.freeze(str(ended(record)))
            policies.keep(self._id, self.policy)
        else:
            policies.release(self.policy, cause or ended(record))
        self.serving = False
        self._trainer.tell(Drop(self._id))
        await self._shared.trainers.release(self._trainer)

    def _next_task(self) -> Task | None:
        record = self._journal.record
        if self._saver.periodic_is_due():
            return partial(self._persist, self._saver.save_periodic)
        for request in self._demands.checkpoints:
            if not request.done and request.step <= record.policy_version:
                return partial(self._persist, partial(self._saver.save_requested, request))
        if self._saver.state_is_due(parking=not record.behind and not self._demands.awake):
            return partial(self._persist, self._saver.save_state)
        return self._advance if record.behind else None

    async def _persist(self, task: Task) -> None:
        """Do a task, on a new trainer if need be."""
        failures = 0
        while True:
            try:
                await self._catch_up()
                return await task()
            except (ArborError, OSError) as raised:
                error, self._caught_up = as_arbor_error(raised), False
                # A shared trainer that died of another run's work says nothing about this one.
                failures += self._trainer.died_working_for in (None, self._id)
                if error.status != 500 or failures == TRIES or not self._journal.record.started:
                    raise error from None
            log.warning("Run %s goes back to its last saved state, because %s", self._id, error)
            self._journal.warn(
                "the trainer failed, and was brought back by a replay; the server's log says why"
            )
            if failures == TRIES - 1:
                # The kernel answers a lack of memory with SIGKILL, which the trainer cannot catch.
                self._micro_batch_tokens = max(1, self._options.micro_batch_tokens // 4)
            await self._replace_dead_trainer()

    async def _replace_dead_trainer(self) -> None:
        if self._trainer.failure.done():
            dead, self._trainer = self._trainer, self._shared.trainers.acquire(self._spec, self._id)
            await self._shared.trainers.release(dead)

    async def _catch_up(self) -> None:
        if not self._caught_up:
            await self._trainer.ready()
            await self._start_from(self._journal.record.saved_step)
            await self._replay()
            self._caught_up = True

    async def _start_from(self, saved_step: int | None) -> None:
        await self._call(Drop(self._id))
        await self._call(self._creation())
        if saved_step is not None:
            await self._call(Load(self._id, str(self._folders.state(self._id, saved_step))))

    def _creation(self) -> Create:
        options, lora = self._options, None
        if adapter := options.adapter:
            targets = None if adapter.target_modules == "all-linear" else adapter.target_modules
            lora = Lora(adapter.r, adapter.lora_alpha, targets)
        return Create(self._id, lora, options.seed, self._micro_batch_tokens, options.gradient_checkpointing)

    async def _serve(self) -> None:
        """The version is written anew, since versions are not synced and a power cut can damage one."""
        record = self._journal.record
        # A run that begins from a checkpoint has weights of its own at version 0.
        changed = 0 if record.saved_step == 0 and not record.started else record.weights_version
        folder = None if changed is None else await self._write_version(changed)
        started = partial(self._journal.update, state="running", started=True, weights_version=changed)
        await self.policy.publish(record.policy_version, folder, started)
        self.serving, self._step_began = True, time.monotonic()
        log.info("Run %s is ready on %s, at step %d", self._id, record.model, record.policy_version)

    async def _publish(
        self, metrics: dict[str, float], changed_weights: bool, commit: Callable[..., None]
    ) -> None:
        """Serve the next version. `commit` must record it, and gets the fields that say so."""
        record, started = self._journal.record, time.monotonic()
        step = record.policy_version + 1

        def commit_step() -> None:
            now = time.monotonic()
            times = {"publish_seconds": now - started, "step_seconds": now - self._step_began}
            version = step if changed_weights else record.weights_version
            commit(policy_version=step, weights_version=version, metrics=metrics | times)
            self._step_began = now

        folder = await self._write_version(step) if changed_weights else None
        await self.policy.publish(step, folder, commit_step)
        self._saver.step_published()
        log.info("Run %s: step %d, %s", self._id, step, headline(self._journal.record.metrics))

    async def _write_version(self, version: int) -> Path:
        folder = self._folders.version(self._id, version)
        async with self._folders.writing(folder, sync=False) as staging:
            await self._write_for_sampling(staging)
        return folder

    async def _write_for_sampling(self, folder: Path) -> None:
        await self._call(Publish(self._id, str(folder)))

    async def _save(self, folder: Path, optimizer: bool = True) -> None:
        await self._call(Save(self._id, str(folder), optimizer))

    async def _call(self, operation: Operation, batch: list[Item] | None = None) -> Result:
        result = await self._trainer.call(operation, batch)
        for warning in result.warnings:
            self._journal.warn(warning)
        return result
