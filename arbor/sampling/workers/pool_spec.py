"""What is needed of a pool of workers, and how its workers are set up."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from arbor.config.basics import DType
from arbor.sampling.models.model import Model
from arbor.sampling.models.size import ModelSize

if TYPE_CHECKING:
    from arbor.sampling.workers.engines.engine import Engine

MIN_CACHE_TOKENS = 4096


@dataclass(frozen=True)
class Workload:
    """What workers are asked to serve, or are able to."""

    size: ModelSize
    dtype: DType
    # The highest rank of an adapter; 0 for none.
    adapter_rank: int = 0
    # Such as `q_proj`.
    adapter_layers: frozenset[str] = frozenset()
    # Only a wish: workers without it still serve.
    fp32_head: bool = False

    def covers(self, other: "Workload") -> bool:
        return self.adapter_rank >= other.adapter_rank and self.adapter_layers >= other.adapter_layers


@dataclass(frozen=True)
class Setup:
    """One way for an engine to run a worker. Bytes are those on each of its devices."""

    engine: "Engine"
    # It may be more than was asked for, so that later runs can share the workers.
    serves: Workload
    # All but the cache: weights, adapters, the CUDA context and what a forward pass takes.
    fixed_bytes: float
    token_bytes: float
    # With a smaller cache, the engine's next setup is the better one.
    good_cache_tokens: int = MIN_CACHE_TOKENS
    most_cache_tokens: float = math.inf
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class WorkerPlan:
    setup: Setup
    # The cache holds at least so many. With a GPU to itself, an engine may find room for more.
    cache_tokens: int
    leaves_room_for_a_trainer: bool = False
    releases_cache: bool = False

    @property
    def bytes_between_steps(self) -> float:
        return self.setup.fixed_bytes + self.cache_tokens * self.setup.token_bytes

    @property
    def bytes_during_steps(self) -> float:
        return self.setup.fixed_bytes if self.releases_cache else self.bytes_between_steps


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
    def engine(self) -> "Engine":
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
