"""What a server's runs share."""

from dataclasses import dataclass

from arbor.config.run import RunOptions
from arbor.config.server import DType, ServerConfig
from arbor.processes.devices import Layout
from arbor.processes.memory import plan_memory
from arbor.runs.trackers import Trackers
from arbor.runs.trainer import Trainers
from arbor.sampling.catalog import Catalog
from arbor.sampling.engines import PoolSpec
from arbor.sampling.models import Model
from arbor.sampling.policies import Policies
from arbor.store.storage import Storage


@dataclass(frozen=True)
class Facilities:
    config: ServerConfig
    layout: Layout
    storage: Storage
    catalog: Catalog
    policies: Policies
    trainers: Trainers
    trackers: Trackers

    def plan(self, model: Model, options: RunOptions) -> PoolSpec:
        """What a run needs of its workers. Refuses one that cannot fit."""
        dtypes: dict[bool | None, DType] = {True: "bfloat16", False: "float32", None: self.layout.dtype}
        dtype = dtypes[options.bf16]
        share = plan_memory(model.size, options, dtype, self.layout, self.config.inference.release_cache)
        rank = options.adapter.r if options.adapter else 0
        return PoolSpec(model, dtype, rank, exclusive=not rank, share=share)

    def max_staleness(self, options: RunOptions) -> int:
        # On shared devices, sampling during a step would only slow the step down.
        return int(not self.layout.shares_devices) if options.max_staleness is None else options.max_staleness
