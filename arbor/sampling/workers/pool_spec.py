"""What a run or a request needs of a pool of workers, and whether a running pool will do."""

import math
from dataclasses import dataclass

from arbor.config.basics import DType
from arbor.sampling.models.model import Model
from arbor.sampling.workers.engines.engine import Engine, WorkerPlan, Workload


@dataclass(frozen=True)
class Room:
    """The bytes of memory that a trainer, with its own base model, leaves free on a worker's GPU."""

    between_steps: float = math.inf
    during_steps: float = math.inf


@dataclass(frozen=True)
class PoolSpec:
    model: Model
    workload: Workload
    # How to set up the workers if a new pool has to be started, because no running pool suits.
    plan: WorkerPlan
    room: Room = Room()
    # The workers of other models that start and stop with these, for the helpers of a run's episodes.
    helpers: tuple["PoolSpec", ...] = ()

    @property
    def exclusive(self) -> bool:
        return self.workload.replaces_weights

    @property
    def dtype(self) -> DType:
        return self.workload.dtype

    @property
    def engine(self) -> Engine:
        return self.plan.setup.engine

    def shares_model_with(self, other: "PoolSpec") -> bool:
        return (self.model, self.dtype) == (other.model, other.dtype) and not (
            self.exclusive or other.exclusive
        )

    def suits(self, need: "PoolSpec", adapter_bytes: float = 0) -> bool:
        """Whether these workers can also serve `need`, with `adapter_bytes` of memory used by other runs."""
        others = adapter_bytes - self.plan.setup.lent_bytes
        return (
            self.shares_model_with(need)
            and self.plan.cache_tokens >= need.workload.context
            and self.plan.setup.serves.covers(need.workload)
            and self.plan.bytes_between_steps + others <= need.room.between_steps
            and self.plan.bytes_during_steps + others <= need.room.during_steps
            and all(any(own.suits(wanted) for own in self.helpers) for wanted in need.helpers)
        )
