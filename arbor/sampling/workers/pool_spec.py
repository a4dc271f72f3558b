"""What a run or a request needs of a pool of workers, and whether a running pool will do."""

import math
from dataclasses import dataclass

from arbor.config.basics import DType
from arbor.sampling.models.model import Model
from arbor.sampling.workers.engines.engine import Engine, WorkerPlan, Workload


@dataclass(frozen=True)
class Room:
    """The bytes that a run's trainer leaves to a worker on the same GPU."""

    between_steps: float = math.inf
    during_steps: float = math.inf


@dataclass(frozen=True)
class PoolSpec:
    model: Model
    workload: Workload
    # For the pool that is started if none suits.
    plan: WorkerPlan
    # Whether its user will replace the base weights, so that nobody else can share the pool.
    exclusive: bool = False
    room: Room = Room()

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
        """Whether this pool can serve another user too. The trainer has `adapter_bytes` for earlier ones."""
        return (
            self.shares_model_with(need)
            and self.plan.setup.serves.covers(need.workload)
            and self.plan.bytes_between_steps + adapter_bytes <= need.room.between_steps
            and self.plan.bytes_during_steps + adapter_bytes <= need.room.during_steps
        )
