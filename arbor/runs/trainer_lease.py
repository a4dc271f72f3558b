"""One run's handle on its policy in a trainer process, which other runs may share."""

import asyncio
import types
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

from arbor.algorithms.updates import TrainablePolicy
from arbor.errors import ArborError, BaseModelChanged
from arbor.processes.waiting import uninterrupted
from arbor.protocol.messages import (
    Create,
    Drop,
    Forward,
    Load,
    Lora,
    Operation,
    Publish,
    Result,
    Save,
    StartProfile,
    TeacherFolders,
    TrainingSequence,
    Vacate,
    WriteProfile,
)
from arbor.runs.journal import Journal
from arbor.runs.planning.planner import RunPlan
from arbor.runs.planning.trainer_memory import MicroBatches
from arbor.runs.teachers import Teachers
from arbor.runs.trainers import Trainers
from arbor.sampling.workers.pool import Pool
from arbor.sampling.workers.pool_spec import PoolSpec
from arbor.store.weights import join_parts

Arguments = ParamSpec("Arguments")
T = TypeVar("T")


_Work = tuple[Operation, list[TrainingSequence] | None]


@types.coroutine
def _pause_for(
    operation: Operation, batch: list[TrainingSequence] | None
) -> Generator[_Work, Result, Result]:
    """Suspend the calling coroutine until `TrainerLease.compute` has had the trainer perform `operation`."""
    return (yield operation, batch)


def _resume(algorithm: Coroutine[_Work, Any, Any], result: Result | None) -> _Work | StopIteration:
    """Run a coroutine to its next trainer operation. StopIteration is returned: no future can raise it."""
    try:
        return algorithm.send(result)
    except StopIteration as end:
        return end


class TrainerLease:
    def __init__(
        self,
        journal: Journal,
        plan: RunPlan,
        spec: PoolSpec,
        pool: Pool,
        trainers: Trainers,
        teachers: Teachers,
    ) -> None:
        run = journal.record
        self._id, self._options, self._spec = run.id, plan.trainer.options, spec
        self._journal, self._trainers, self._pool = journal, trainers, pool
        self._acquire = partial(trainers.acquire, spec, run.id, run.owner)
        self._find_teacher = partial(teachers.folders_of, run)
        self.planned_batches = self._batches = plan.micro_batches_beside(pool.spec.plan)
        # Whether the trainer holds the reference model. For full weights, it is loaded on first use.
        self._has_reference = False
        self._has_teacher = False
        # Whether the trainer profiles the work done in `compute`, for a later `write_profile`.
        self.profiling = False
        self._trainer = self._acquire()
        pool.adapter_bytes[run.id] = plan.trainer.adapter_bytes + plan.trainer.teacher_bytes

    async def compute(
        self,
        algorithm: Callable[Concatenate[TrainablePolicy, Arguments], Coroutine[Any, Any, T]],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> T:
        """Run a training coroutine on the trainer, which may borrow the inference workers' KV cache memory.

        `algorithm` runs in a thread, off the event loop, and pauses for each operation that it asks of the
        trainer. It must therefore await nothing but the methods of its `TrainablePolicy`.
        """
        if self.profiling:
            await self._perform(StartProfile(self._id))
        async with self._pool.lending_memory(take_back=self._vacate):
            running = algorithm(TrainablePolicy(self._id, _pause_for), *args, **kwargs)
            result = None
            while True:
                work = await uninterrupted(asyncio.to_thread(_resume, running, result))
                if isinstance(work, StopIteration):
                    return cast(T, work.value)
                result = await self._perform(*work)

    async def _vacate(self) -> None:
        """Make the trainer free the memory borrowed from the workers' KV cache, or kill it if it cannot."""
        try:
            await self._trainer.perform(Vacate(self._id))
        except ArborError as error:
            await self._trainer.kill(str(error))

    async def reset(self, saved_state: Path | None, like: Path | None) -> None:
        """Create the trainer's policy afresh, from the adapter in `like` if any, and load `saved_state`."""
        self.profiling = False  # The replay that follows a reset does not belong in a step's profile.
        await self._trainer.ready()
        await self._trainer.get_base_model(self._pool, self._id)
        await self._perform(Drop(self._id))
        async with self._reading_base_model():
            await self._perform(self._creation(like, await self._find_teacher()))
        # Looking the teacher up again raises if its files were replaced while the trainer read them.
        self._has_teacher = await self._find_teacher() is not None
        self._has_reference = bool(self._options.adapter)
        if saved_state:
            await self._perform(Load(self._id, str(saved_state)))

    @asynccontextmanager
    async def _reading_base_model(self) -> AsyncIterator[None]:
        """Raise if the base model's files change before or while the trainer reads them in this block."""
        await self._spec.model.require_unchanged()
        try:
            yield
        finally:
            try:
                await self._spec.model.require_unchanged()
            except BaseModelChanged as error:
                # Kill the trainer: it may have read either version of the model, and other runs share it.
                await self._trainer.kill(str(error))
                raise

    def _creation(self, like: Path | None, teacher: TeacherFolders | None) -> Create:
        options, lora = self._options, None
        if adapter := options.adapter:
            targets = None if adapter.target_modules == "all-linear" else adapter.target_modules
            lora = Lora(
                adapter.r, adapter.lora_alpha, targets, adapter.use_rslora, str(like) if like else None
            )
        batches = self._batches
        settings = Create(
            self._id,
            lora,
            options.seed,
            batches.tokens,
            teacher=teacher,
            fp32_head=options.fp32_head,
            # After `use_less_memory`, with gradient checkpointing, recompute shared prefixes; do not cache.
            holds_prefixes=batches is self.planned_batches or not batches.checkpointing,
        )
        return batches.applied_to(settings)

    async def write_for_sampling(self, folder: Path) -> None:
        await self._perform(Publish(self._id, str(folder)))
        await asyncio.to_thread(join_parts, folder)

    async def write_checkpoint(self, folder: Path, optimizer: bool = True) -> None:
        await self._perform(Save(self._id, str(folder), optimizer))

    async def write_profile(self, folder: Path) -> None:
        await self._perform(WriteProfile(self._id, str(folder)))

    @property
    def blame(self) -> float:
        """How much the last failure counts against this run's tries."""
        if self._trainer.died_with_a_worker:
            # Finding a sample that kills workers costs several of them, but the run's own need for memory can
            # be what kills one too.
            return 1 / 4
        return float(self._trainer.died_working_for in (None, self._id))

    def use_less_memory(self) -> None:
        """Quarter the planned micro-batch size, from the next `reset` on."""
        planned = self.planned_batches
        self._batches = MicroBatches(max(1, planned.tokens // 4), planned.checkpoints_some_layers)

    async def replace_if_dead(self) -> None:
        if self._trainer.failure.done():
            dead, self._trainer = self._trainer, self._acquire()
            await self._trainers.release(dead)

    async def release(self) -> None:
        del self._pool.adapter_bytes[self._id]
        self._trainer.send(Drop(self._id))
        await self._trainers.release(self._trainer)

    async def _perform(self, operation: Operation, batch: list[TrainingSequence] | None = None) -> Result:
        scorer = operation.scorer if isinstance(operation, Forward) else "policy"
        is_reference = scorer == "reference" or (scorer == "teacher" and not self._has_teacher)
        loads_reference = is_reference and not self._has_reference
        async with self._reading_base_model() if loads_reference else nullcontext():
            result = await self._trainer.perform(operation, batch)
        self._has_reference |= loads_reference
        for warning in result.warnings:
            self._journal.warn(warning)
        return result
