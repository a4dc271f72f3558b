"""What is needed of a pool of workers, or what one offers."""

from dataclasses import dataclass, field

from arbor.config.basics import DType
from arbor.processes.memory import CacheBudget
from arbor.sampling.models.model import Model


@dataclass(frozen=True)
class PoolSpec:
    model: Model
    dtype: DType
    # The highest rank of an adapter; 0 for none.
    adapter_rank: int = 0
    # Whether its user will replace the base weights, so that nobody else can share the pool.
    exclusive: bool = False
    cache: CacheBudget = field(default_factory=CacheBudget)

    def shares_model_with(self, other: "PoolSpec") -> bool:
        return (self.model, self.dtype) == (other.model, other.dtype) and not (
            self.exclusive or other.exclusive
        )

    def suits(self, need: "PoolSpec") -> bool:
        return (
            self.shares_model_with(need)
            and self.adapter_rank >= need.adapter_rank
            and self.cache.suits(need.cache)
        )
