"""Carrying out a Tinker client's stored calls in order, and storing one result for each call."""

import logging
import math
import time
from collections import Counter
from functools import partial

from msgspec.structs import replace

from arbor.algorithms.metrics import Metrics, finite
from arbor.algorithms.updates import NOT_FINITE, TrainablePolicy, token_counts
from arbor.config.run import GRPO_RATES
from arbor.errors import ArborError, InvalidInput, ModelNotFound, RunEnded
from arbor.protocol.messages import Adam
from arbor.runs.checkpoints.starting_weights import OtherAdapter, find_starting_weights
from arbor.runs.learner import Learner
from arbor.runs.planning.targets import with_experts
from arbor.runs.tinker.passes import run_pass
from arbor.runs.tinker.record import TinkerJournal
from arbor.store.folders import discard
from arbor.store.tinker_calls import (
    CallFailure,
    ForwardBackwardCall,
    ForwardBackwardResult,
    LoadCall,
    LoadResult,
    OptimStepCall,
    OptimStepResult,
    SaveCall,
    SaveResult,
    TinkerCall,
    closes_step,
)
from arbor.store.tinker_paths import TinkerPath

log = logging.getLogger(__name__)


class TinkerLearner(Learner):
    _journal: TinkerJournal
    # Totals over the backward passes since the last optimizer step, which become the next step's metrics.
    _accumulated: Counter[str]
    # How the accumulated passes reduce their loss, such as "a sum". One step cannot mix two reductions.
    _step_reduction = ""

    async def _advance(self) -> None:
        pending = await self._journal.call_after(self._journal.record.last_result)
        assert pending
        number, call = pending
        # A profile starts only at a backward pass, since forward-only calls may never be followed by a step.
        self._trainer.profiling &= isinstance(call, ForwardBackwardCall) and call.backward
        try:
            await self._recovery.retry(partial(self._carry_out, number, call))
        except ArborError as error:
            if error.parks_run or isinstance(error, RunEnded):
                raise
            log.warning("Run %s: call %d failed, because %s", self._id, number, error)
            failure = CallFailure(str(error), callers_fault=error.status < 500)
            if closes_step(call):
                commit = partial(self._journal.add_step_result, number, failure)
                await self._publisher.publish_step({}, False, commit)
            else:
                await self._journal.add_result(number, failure)
            # Only the failed call is lost, unless replaying the earlier calls fails too, which ends the run.
            await self._recovery.catch_up()

    async def _replay(self) -> None:
        self._accumulated = Counter()
        number = 0
        while stored := await self._journal.call_after(number):
            number, call = stored
            if number > self._journal.record.last_result:
                break
            if isinstance(call, ForwardBackwardCall):
                await self._forward_backward(call)
            elif isinstance(call, OptimStepCall):
                await self._optim_step(call)

    async def _carry_out(self, number: int, call: TinkerCall) -> None:
        journal = self._journal
        match call:
            case ForwardBackwardCall(backward=True) if (
                self._accumulated and _reduction(call) != self._step_reduction
            ):
                mixed = f"this loss is {_reduction(call)}, and the step so far is {self._step_reduction}"
                remedy = "call optim_step first, or set skip_token_normalization for both"
                await journal.add_result(number, CallFailure(f"{mixed}; {remedy}", callers_fault=True))
            case ForwardBackwardCall():
                result = await self._forward_backward(call)
                await journal.add_result(number, result, added_gradient=call.backward)
            case SaveCall():
                await journal.add_result(number, await self._save(call))
            case OptimStepCall():
                metrics = await self._optim_step(call)
                stepped = OptimStepResult(metrics, journal.record.optimizer_steps + 1)
                commit = partial(journal.add_step_result, number, stepped)
                await self._publisher.publish_step(metrics, "grad_norm" in metrics, commit)
            case LoadCall():
                old_state = journal.record.saved_step
                commit = partial(journal.add_step_result, number, await self._load(call), state_is_saved=True)
                await self._publisher.publish_step({}, True, commit)
                if old_state is not None:
                    await discard(self._folders.state(self._id, old_state))

    async def _forward_backward(self, call: ForwardBackwardCall) -> ForwardBackwardResult:
        started = time.monotonic()
        result, sums = await self._trainer.compute(run_pass, call)
        if call.backward:
            self._accumulated.update({name: sums[name] for name in ("loss", "tokens")})
            self._accumulated.update(token_counts(sums))
            self._accumulated.update({"items": len(call.data), "train_seconds": time.monotonic() - started})
            if call.averaged:
                self._accumulated["normaliser"] += result.units
            self._step_reduction = _reduction(call)
        return result

    async def _optim_step(self, call: OptimStepCall) -> Metrics:
        """Apply the accumulated gradient. The returned metrics have `grad_norm` only if weights changed."""
        metrics = {"learning_rate": call.learning_rate, **self._accumulated}
        if self._accumulated:
            scale = 1 / max(1, self._accumulated["normaliser"])
            adam = Adam(
                call.learning_rate, call.betas, call.epsilon, call.weight_decay, call.max_grad_norm, scale
            )
            metrics["loss"] *= scale
            metrics["grad_norm"] = await self._trainer.compute(TrainablePolicy.optimizer_step, adam)
            if not math.isfinite(metrics["grad_norm"]):
                self._journal.warn(NOT_FINITE)
        self._accumulated = Counter()
        return finite(metrics)

    async def _save(self, call: SaveCall) -> SaveResult | CallFailure:
        existing = self._journal.record.listed_checkpoints.get(call.name)
        # A checkpoint with this call's own timestamp is no conflict: this call saved it just before a crash.
        if existing and existing.created_at != call.checkpoint.created_at and not call.overwrite:
            remedy = "overwrite=True" if call.optimizer else "delete it"
            taken = f"{TinkerPath.of(self._id, call.name)} already exists; use another name, or {remedy}"
            return CallFailure(taken, callers_fault=True)
        record = self._journal.record
        checkpoint = replace(
            call.checkpoint, step=record.policy_version, optimizer_steps=record.optimizer_steps
        )
        await self._saver.save(call.name, checkpoint, call.optimizer)
        return SaveResult(call.name, checkpoint)

    async def _load(self, call: LoadCall) -> LoadResult:
        """Load a checkpoint, and copy it as the run's recovery state so that no replay needs the original."""
        record = self._journal.record
        options = self._options.model_dump(include={"lora_config"}) | {"resume": call.optimizer}
        mismatch = InvalidInput(f"{call.source} is of another base model or adapter than this run")
        try:
            start = await find_starting_weights(
                call.source, {"request": options}, GRPO_RATES, record.owner, self._catalog, self._folders
            )
            _, saved = self._catalog.checkpoint(TinkerPath.parse(call.source), record.owner)
        except ModelNotFound as error:
            # Fail only this call: a ModelNotFound would be taken for the run's own, and suspend the run.
            raise InvalidInput(str(error)) from None
        except OtherAdapter:
            raise mismatch from None
        theirs, ours = start.model, self._model
        same_base = theirs.folder.path == ours.folder.path and theirs.revision == ours.revision
        if not (same_base and theirs.quantization == ours.quantization and start.checkpoint):
            raise mismatch
        step = record.policy_version + 1
        await start.copy_for(self._id, self._folders, step)
        state = self._folders.state(self._id, step)
        # A checkpoint may lack only the experts, which no client can ask to leave out. The run then does too.
        loaded, own = start.options.adapter, self._options.adapter
        lacks_experts = loaded and own and with_experts(loaded).target_modules == own.target_modules
        await self._trainer.reset(state, like=state if lacks_experts else self._folders.saved_state(record))
        self._accumulated = Counter()
        steps = saved.step if saved.optimizer_steps is None else saved.optimizer_steps
        return LoadResult(call.source, steps if call.optimizer else 0)


def _reduction(call: ForwardBackwardCall) -> str:
    return f"a mean over {call.unit}" if call.averaged else "a sum"
