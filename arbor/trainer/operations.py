"""Carries out the server's commands, such as a forward pass or an optimizer step, on one trainer rank."""

import gc
import math
import time
from pathlib import Path

from arbor.modeling.tensors import empty_cache
from arbor.protocol.messages import (
    Continue,
    Create,
    Drop,
    Forward,
    ForwardBackward,
    Load,
    Operation,
    OptimizerStep,
    Publish,
    Result,
    Save,
    StartProfile,
    TrainingSequence,
    UseBase,
    Vacate,
    WriteProfile,
)
from arbor.trainer.passes import Pass, Steps
from arbor.trainer.policies import Base, FullPolicy, LoraPolicy, TrainedPolicy
from arbor.trainer.profiling import Profiler


class Rank:
    def __init__(
        self, base: Base, rank: int = 0, ranks: int = 1, time_slice_seconds: float = math.inf
    ) -> None:
        self._base = base
        self.number, self._ranks = rank, ranks
        self._profiler = Profiler(base.device, rank)
        # FSDP ranks must all switch between runs at the same point, so they yield after every micro-batch.
        self._time_slice_seconds = 0 if base.sharded else time_slice_seconds
        self.policies: dict[str, TrainedPolicy] = {}
        self._unfinished: dict[str, tuple[Pass, Steps]] = {}

    def is_collective(self, operation: Operation) -> bool:
        """Whether the ranks wait for each other within this operation."""
        return self._base.sharded or (self._ranks > 1 and isinstance(operation, OptimizerStep))

    def perform(self, operation: Operation, batch: list[TrainingSequence]) -> Result:
        with self._profiler.around(operation):
            result = self._perform(operation, batch)
        if not result.unfinished:
            empty_cache(self._base.device)  # A worker on the same device may need the cached memory.
        return result

    def _perform(self, operation: Operation, batch: list[TrainingSequence]) -> Result:
        name = operation.policy
        match operation:
            case UseBase():
                self._base.quantization = operation.quantization
                self._base.loan = operation.loans[self.number] if operation.loans else None
            case Create(lora=None):
                self.policies[name] = FullPolicy(self._base, operation)
            case Create(lora=lora) if lora:
                self.policies[name] = LoraPolicy(self._base, operation, lora)
            case Forward() | ForwardBackward():
                work = Pass(self.policies[name], operation, batch, self.number, self._ranks)
                return self._run_time_slice(name, work, work.steps())
            case Continue() if name in self._unfinished:
                return self._run_time_slice(name, *self._unfinished.pop(name))
            case OptimizerStep():
                norm = self.policies[name].optimizer.step(operation.adam)
                return Result(sums={"grad_norm": norm} if self.number == 0 else {})
            case Publish():
                self.policies[name].publish(Path(operation.folder))
            case Save():
                self.policies[name].write_weights(Path(operation.folder), exact=True)
                if operation.optimizer:
                    self.policies[name].write_training(Path(operation.folder))
            case Load():
                self.policies[name].read_weights(Path(operation.folder))
                self.policies[name].read_training(Path(operation.folder))
            case StartProfile():
                self._profiler.start(name)
            case WriteProfile():
                self._profiler.write(name, Path(operation.folder))
            case Vacate():
                self._unfinished.pop(name, None)
                gc.collect()  # The traceback of a failed pass holds tensors in a reference cycle.
            case Drop():
                self._profiler.stop(name)
                self._unfinished.pop(name, None)
                self.policies.pop(name, None)
                gc.collect()  # A model and its hooks form a cycle, which only the collector frees.
        return Result()

    def _run_time_slice(self, name: str, work: Pass, steps: Steps) -> Result:
        for paused, _ in self._unfinished.values():
            paused.free_activations()
        deadline = time.monotonic() + self._time_slice_seconds
        try:
            next(steps)
            while time.monotonic() < deadline:
                next(steps)
        except StopIteration as end:
            result: Result = end.value
            return result
        self._unfinished[name] = work, steps
        return Result(unfinished=True)
