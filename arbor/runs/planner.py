"""What a run's options come to on this server's devices."""

from dataclasses import dataclass

from arbor.config.basics import DType
from arbor.config.run import RunOptions
from arbor.processes.devices import Layout
from arbor.processes.memory import plan_memory
from arbor.sampling.models.model import Model
from arbor.sampling.workers.engines.engine import Engine
from arbor.sampling.workers.pool_spec import PoolSpec


@dataclass(frozen=True)
class Planner:
    layout: Layout
    engine: Engine
    # The config's `inference.release_cache`.
    release_cache: bool | None

    @property
    def ranks(self) -> int:
        return self.layout.ranks

    def pool_for(self, model: Model, options: RunOptions) -> PoolSpec:
        """What a run needs of its workers. Refuses a run that cannot fit."""
        dtypes: dict[bool | None, DType] = {True: "bfloat16", False: "float32", None: self.layout.dtype}
        dtype, rank = dtypes[options.bf16], options.adapter.r if options.adapter else 0
        worker = self.engine.memory(rank)
        cache = plan_memory(model.size, options, dtype, self.layout, worker, self.release_cache)
        return PoolSpec(model, dtype, rank, exclusive=not rank, cache=cache)

    def max_staleness(self, options: RunOptions) -> int:
        # On shared devices, sampling during a step would only slow the step down.
        return int(not self.layout.shares_devices) if options.max_staleness is None else options.max_staleness
