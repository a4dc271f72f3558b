"""A run whose client writes the loop. Its instructions are stored, obeyed in order, and answered once."""

import logging
import math
import time
from collections import Counter
from functools import partial
from typing import Any

from arbor.errors import ArborError, InvalidInput, Overloaded, RunEnded, StorageFull
from arbor.protocol.messages import Call, Forward, ForwardBackward, Item, Loss, OptimizerStep
from arbor.runs.journal import ended
from arbor.runs.learner import Learner
from arbor.runs.metrics import finite
from arbor.runs.origins import find_origin
from arbor.runs.run import Run
from arbor.runs.updates import NOT_FINITE
from arbor.store.addresses import Address
from arbor.store.folders import discard
from arbor.store.instructions import (
    Answer,
    Datum,
    Failed,
    Instruction,
    Keep,
    Kept,
    Learn,
    Optimize,
    Restore,
    Restored,
    Scored,
    Stepped,
    closes_step,
)
from arbor.store.records import State

log = logging.getLogger(__name__)


class InstructedLearner(Learner):
    # Of the passes whose gradient the trainer holds.
    _sums: Counter[str]

    async def _advance(self) -> None:
        pending = self._shared.storage.database.instruction_after(self._id, self._journal.record.answered)
        assert pending
        number, instruction = pending
        try:
            await self._persist(partial(self._obey, number, instruction))
        except (RunEnded, StorageFull):
            raise
        except ArborError as error:
            log.warning("Run %s: instruction %d failed, because %s", self._id, number, error)
            failed = Failed(str(error), callers_fault=error.status < 500)
            if closes_step(instruction):
                await self._close_step(number, failed, {}, changed_weights=False)
            else:
                self._journal.add_answer(number, failed, had_effect=False)
            # If the replay is what fails, this ends the run.
            await self._replace_dead_trainer()
            await self._persist(self._catch_up)

    async def _replay(self) -> None:
        self._sums, number = Counter(), 0
        while stored := self._shared.storage.database.instruction_after(self._id, number):
            number, instruction = stored
            if number > self._journal.record.answered:
                break
            if isinstance(instruction, Learn):
                await self._learn(instruction)
            elif isinstance(instruction, Optimize):
                await self._optimize(instruction)

    async def _obey(self, number: int, instruction: Instruction) -> None:
        match instruction:
            case Learn():
                self._journal.add_answer(number, await self._learn(instruction), instruction.backward)
            case Keep():
                self._journal.add_answer(number, await self._keep(instruction), had_effect=False)
            case Optimize():
                metrics = await self._optimize(instruction)
                await self._close_step(number, Stepped(metrics), metrics, "grad_norm" in metrics)
            case Restore():
                old, step = self._journal.record.saved_step, await self._restore(instruction)
                await self._close_step(number, Restored(instruction.source), {}, True, saved_step=step)
                if old is not None:
                    await discard(self._folders.state(self._id, old))

    async def _close_step(
        self, number: int, answer: Answer, metrics: dict[str, float], changed_weights: bool, **fields: Any
    ) -> None:
        commit = partial(self._journal.add_answer, number, answer, changed_weights, **fields)
        await self._publish(metrics, changed_weights, commit)

    async def _learn(self, learn: Learn) -> Scored:
        loss, started = _loss(learn), time.monotonic()
        operation = ForwardBackward(self._id, loss) if learn.backward else Forward(self._id, loss=loss)
        async with self.policy.pool.lending_memory():
            result = await self._call(operation, list(map(_item, learn.data)))
        if learn.backward:
            self._sums.update({name: result.sums[name] for name in ("loss", "tokens")})
            self._sums.update({"items": len(learn.data), "train_seconds": time.monotonic() - started})
        logprobs = [result.logprobs[index] for index in range(len(learn.data))]
        return Scored(result.sums["loss"], logprobs, [datum.columns for datum in learn.data])

    async def _optimize(self, settings: Optimize) -> dict[str, float]:
        """The metrics have a `grad_norm` only if the weights changed."""
        metrics = {"learning_rate": settings.learning_rate, **self._sums}
        if self._sums:
            adam = settings.betas, settings.epsilon, settings.weight_decay, settings.max_grad_norm
            async with self.policy.pool.lending_memory():
                metrics |= (await self._call(OptimizerStep(self._id, settings.learning_rate, *adam))).sums
            if not math.isfinite(metrics["grad_norm"]):
                self._journal.warn(NOT_FINITE)
        self._sums = Counter()
        return finite(metrics)

    async def _keep(self, keep: Keep) -> Kept | Failed:
        old = self._journal.record.listed_checkpoints.get(keep.name)
        # One with the same time is this instruction's own, from before a crash.
        if old and old.created_at != keep.checkpoint.created_at and not keep.overwrite:
            remedy = "overwrite=True" if keep.optimizer else "delete it"
            taken = f"{Address.of(self._id, keep.name)} already exists; use another name, or {remedy}"
            return Failed(taken, callers_fault=True)
        save = partial(self._save, optimizer=keep.optimizer)
        await self._saver.keep(
            keep.name, keep.checkpoint, self._write_for_sampling if keep.checkpoint.snapshot else save
        )
        return Kept(keep.name, keep.checkpoint)

    async def _restore(self, restore: Restore) -> int:
        """The checkpoint becomes the saved state of a step of its own, so no replay needs it."""
        record, options = self._journal.record, self._options.model_copy(update={"resume": restore.optimizer})
        origin = await find_origin(restore.source, options, record.owner, self._shared)
        if origin.model != self._spec.model or origin.warnings or not origin.checkpoint:
            raise InvalidInput(f"{restore.source} is of another base model or adapter than this run")
        await origin.copy_for(self._id, self._folders, step := record.policy_version + 1)
        await self._start_from(step)
        self._sums = Counter()
        return step


def _item(datum: Datum) -> Item:
    # A completion's last token is never read, since the targets take its place.
    call = Call(datum.tokens[:1], [*datum.tokens[1:], 0], targets=datum.targets)
    return Item([call], datum.advantages, old_logprobs=datum.logprobs, ratio_mask=datum.ratio_mask or 1.0)


def _loss(learn: Learn) -> Loss:
    high = math.inf if learn.clip_high_threshold is None else learn.clip_high_threshold
    bounds = learn.clip_low_threshold or 0.0, high
    match learn.loss:
        case "cross_entropy" | "dro":
            return Loss("likelihood", pull=learn.beta)
        case "importance_sampling" | "ppo":
            return Loss("ppo", *bounds)
        case "cispo":
            return Loss("cispo", *bounds)
        case "gspo":
            return Loss("ppo", *bounds, ratio_level="sequence_token")


class InstructedRun(Run):
    _learner_class = InstructedLearner

    async def instruct(self, number: int, instruction: Instruction) -> None:
        """Once this returns, it is on disk. Numbers rise, and may have gaps. An old one is a repeat."""
        if number > self.record.instructed:
            # A parked run that cannot have devices says so now, while the call can still be refused.
            await self._wake_until(lambda: self._learner)
        record, limit = self.record, self._shared.config.limits.queued_groups
        if number <= record.instructed:
            return
        if self._terminating or record.ending:
            raise ended(record)
        if record.instructed - record.answered >= limit:
            raise Overloaded(f"{limit} requests are waiting for the trainer (limits.queued_groups)")
        self._journal.add_instruction(number, instruction)
        self._wake()

    async def answered(self, number: int) -> None:
        """Raises if the run ends first, or cannot work at present."""
        if self.record.answered < number <= self.record.instructed:
            await self._wake_until(lambda: self.record.answered >= number)

    def finish(self, state: State) -> None:
        """End once all that was accepted has its answer."""
        self._journal.update(**{"ending" if self.record.behind else "state": state})
