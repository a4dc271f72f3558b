"""A live GRPO run: it takes groups in, and works through steps and checkpoints in the order asked."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from msgspec.structs import replace

from arbor.config.run import RunOptions
from arbor.errors import ArborError, InvalidInput, RunEnded
from arbor.processes.waiting import Changes, Failure, together
from arbor.protocol.messages import Create, Drop, Lora, Publish, Save
from arbor.runs.advantages import why_no_signal
from arbor.runs.grpo import train_step
from arbor.runs.items import PostedItem, TokenFinder
from arbor.runs.schedule import step_is_full
from arbor.runs.trainer import Trainer, Trainers
from arbor.sampling.policies import Policies
from arbor.store.folders import write_manifest
from arbor.store.records import Checkpoint, Group, RunRecord, State
from arbor.store.storage import Storage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Receipt:
    group_id: str
    outcome: Literal["queued", "skipped", "duplicate"]
    reason: str | None = None
    exact: int = 0
    retokenized: int = 0


def ended(record: RunRecord) -> RunEnded:
    how = {"failed": f"failed: {record.error}", "cancelled": "was cancelled"}.get(
        record.state, "was terminated"
    )
    return RunEnded(f"run {record.id} {how}")


class Run:
    def __init__(
        self, record: RunRecord, storage: Storage, policies: Policies, trainers: Trainers, trainer: Trainer
    ) -> None:
        self.record, self.id = record, record.id
        self._database, self._folders = storage.database, storage.folders
        self._policies, self._trainers, self._trainer = policies, trainers, trainer
        served = policies.live[self.id]
        self._policy, self._options = served.policy, served.options
        self._finder = TokenFinder(self.id, served.model, self._options, self._database, self.warn)
        self._jobs: asyncio.Queue[Callable[[], Awaitable[None]]] = asyncio.Queue()
        self._changes = Changes()
        self._terminating = False
        self._cause: ArborError | None = None
        self._work = asyncio.create_task(self._do_jobs())
        self.released = asyncio.create_task(self._release_when_done())

    async def started(self) -> None:
        await self._changes.until(lambda: self.record.state != "starting")
        if not self.record.live:
            raise self._cause or ended(self.record)

    async def accept(self, items: list[PostedItem], retry_key: str | None) -> Receipt:
        """Store a group. Once this returns, it is on disk with its step number."""
        if receipt := self._repeat_of(retry_key):
            return receipt
        rollouts = await self._finder.rollouts(items)
        if receipt := self._repeat_of(retry_key):
            return receipt
        if self._terminating or not self.record.live:
            raise ended(self.record)

        group = Group(rollouts, why_no_signal(rollouts, self._options))
        record = replace(
            self.record,
            accepted=self.record.accepted + 1,
            skipped=self.record.skipped + bool(group.skipped),
            open_groups=self.record.open_groups + 1,
            open_items=self.record.open_items + len(rollouts),
        )
        step = record.step + 1
        if step_is_full(record.open_groups, record.open_items, self._options, self._trainer.ranks):
            record = _with_step_closed(record)
        self._database.add_group(record, step, retry_key, group)
        self._adopt(record)
        if self._options.num_generations not in (None, len(rollouts)):
            self.warn("a group's size differs from num_generations; groups of any size are trained")

        exact = sum(rollout.samples[0].logprobs is not None for rollout in rollouts)
        outcome: Literal["queued", "skipped"] = "skipped" if group.skipped else "queued"
        return Receipt(f"{self.id}:{record.accepted}", outcome, group.skipped, exact, len(rollouts) - exact)

    def _repeat_of(self, retry_key: str | None) -> Receipt | None:
        number = self._database.group_number(self.id, retry_key)
        return Receipt(f"{self.id}:{number}", "duplicate", "it was accepted before") if number else None

    async def flush(self) -> None:
        """Wait until everything accepted so far is trained and served."""
        if self.record.open_groups:
            self._save(_with_step_closed(self.record))
        step = self.record.step
        await self._until(lambda: self.record.policy_version >= step)

    async def checkpoint(self, name: str, metadata: dict[str, Any]) -> None:
        """Save the weights as they are after the steps closed so far. A failure leaves the run alive."""
        folder = self._folders.checkpoint(self.id, name)
        if name in self.record.checkpoints:
            for other in self._database.runs():
                if other.model == str(folder) and (other.started or other.live):
                    raise InvalidInput(f"run {other.id} is built on the checkpoint {name}; use another name")
        outcome: list[Exception | None] = []

        async def job() -> None:
            try:
                await self._write_checkpoint(name, metadata)
                outcome.append(None)
            except (ArborError, OSError) as error:
                outcome.append(ArborError(f"saving the checkpoint {name} failed: {error}"))
            self._changes.notify()

        self._jobs.put_nowait(job)
        await self._until(lambda: outcome)
        if outcome[0]:
            raise outcome[0]

    async def terminate(self) -> None:
        await self._changes.until(lambda: not self._terminating)
        if self.record.live:
            self._terminating = True
            try:
                await self.flush()
                await self.checkpoint("final", {})
                self.end("succeeded")
            finally:
                self._terminating = False
                self._changes.notify()
        if self.record.state != "succeeded":
            raise ended(self.record)
        await asyncio.shield(self.released)

    def end(self, state: State, cause: ArborError | None = None) -> None:
        if not self.record.live:
            return
        self._cause = cause
        self._adopt(replace(self.record, state=state, error=cause and str(cause)))
        self._work.cancel()
        self._policies.end_run(self.id, str(ended(self.record)))
        log.log(logging.ERROR if cause else logging.INFO, "%s", ended(self.record))
        self._database.save_run(self.record)

    def warn(self, warning: str) -> None:
        if warning not in self.record.warnings:
            log.warning("Run %s: %s", self.id, warning)
            self._save(replace(self.record, warnings=[*self.record.warnings, warning]))

    def _save(self, record: RunRecord) -> None:
        self._database.save_run(record)
        self._adopt(record)

    def _adopt(self, record: RunRecord) -> None:
        if record.step > self.record.step:
            self._policy.step_closed(record.step)
            self._jobs.put_nowait(partial(self._train, record.step))
        self.record = record
        self._changes.notify()

    async def _until(self, condition: Callable[[], object]) -> None:
        """Every job has a deadline and ends the run if it misses it, so this wait is bounded too."""
        await self._changes.until(lambda: condition() or not self.record.live)
        if not condition():
            raise ended(self.record)

    async def _do_jobs(self) -> None:
        try:
            self._database.save_run(self.record)
            await together([self._policy.ready(), self._create_policy()])
            self._save(replace(self.record, state="running", started=True))
            while True:
                await (await self._jobs.get())()
        except ArborError as error:
            self.end("failed", error)
        except Exception as error:
            log.exception("Run %s", self.id)
            self.end("failed", ArborError(f"{type(error).__name__}: {error}"))

    async def _create_policy(self) -> None:
        await self._trainer.ready()
        await self._trainer.call(_create(self.id, self._options))

    async def _release_when_done(self) -> None:
        failures: list[Failure] = [self._trainer.failure, self._policy.pool.failure]
        watched: list[asyncio.Future[Any]] = [self._work, *failures]
        await asyncio.wait(watched, return_when=asyncio.FIRST_COMPLETED)
        try:
            for failure in failures:
                if failure.done():
                    self.end("failed", failure.result())
            self._trainer.tell(Drop(self.id))
        finally:
            await self._trainers.release(self._trainer)

    async def _train(self, step: int) -> None:
        started = time.monotonic()
        groups = self._database.groups(self.id, step)
        async with self._policy.pool.lending_memory():
            outcome = await train_step(
                self._trainer.call, self.id, groups, step, self._options, self._trainer.ranks
            )
        trained = time.monotonic()
        folder = self._folders.version(self.id, step) if outcome.changed_weights else None
        if folder:
            async with self._folders.writing(folder, sync=False) as staging:
                await self._trainer.call(Publish(self.id, str(staging)))
        await self._policy.publish(step, folder)

        timings = {"train_seconds": trained - started, "publish_seconds": time.monotonic() - trained}
        record = replace(
            self.record,
            policy_version=step,
            weights_version=step if folder else self.record.weights_version,
            trained=self.record.trained + sum(not group.skipped for group in groups),
            metrics=outcome.metrics | timings,
        )
        self._database.add_step(record)
        self._adopt(record)
        log.info("Run %s: step %d, reward %.3f", self.id, step, outcome.metrics["reward"])
        for warning in outcome.warnings:
            self.warn(warning)

    async def _write_checkpoint(self, name: str, metadata: dict[str, Any]) -> None:
        step = self.record.policy_version
        async with self._folders.writing(self._folders.checkpoint(self.id, name), sync=True) as staging:
            await self._trainer.call(Save(self.id, str(staging)))
            write_manifest(staging, self.id, self.record.model, step)
        others = {key: value for key, value in self.record.checkpoints.items() if key != name}
        self._save(replace(self.record, checkpoints=others | {name: Checkpoint(step, time.time(), metadata)}))


def _with_step_closed(record: RunRecord) -> RunRecord:
    return replace(record, step=record.step + 1, open_groups=0, open_items=0)


def _create(policy: str, options: RunOptions) -> Create:
    lora = None
    if adapter := options.adapter:
        targets = None if adapter.target_modules == "all-linear" else adapter.target_modules
        lora = Lora(adapter.r, adapter.lora_alpha, targets)
    return Create(policy, lora, options.seed, options.micro_batch_tokens, options.gradient_checkpointing)
