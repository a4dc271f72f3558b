"""Plans a run on this server's devices: its engine, precision, cache and micro-batches."""

import logging
from dataclasses import dataclass

from arbor.config.basics import BYTES, DType
from arbor.config.run import RunOptions
from arbor.errors import InvalidInput
from arbor.processes.devices import Layout
from arbor.protocol.adapter_targets import tail
from arbor.runs.planning.memory import Memory
from arbor.runs.planning.targets import adapted_layers, narrowed_to_served
from arbor.runs.planning.trainer_memory import MicroBatches, TrainerMemory
from arbor.sampling.models.model import Model, Weights
from arbor.sampling.models.size import HEAD, ModelSize
from arbor.sampling.workers.engines.engine import Engine, WorkerPlan, Workload
from arbor.sampling.workers.pool_spec import PoolSpec
from arbor.store.records import Teacher

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunPlan:
    memory: Memory
    trainer: TrainerMemory
    workload: Workload
    workers: WorkerPlan
    warnings: list[str]

    def pool_for(self, model: Model) -> PoolSpec:
        exclusive = not self.workload.adapter_rank
        return PoolSpec(model, self.workload, self.workers, exclusive, self.memory.room_beside(self.trainer))

    def micro_batches_beside(self, workers: WorkerPlan) -> MicroBatches:
        """The micro-batch settings that fit beside these inference workers, which may be another run's."""
        return self.trainer.micro_batches(self.memory.room_for_a_step(self.trainer, workers))

    def has_room_to_read_hints(self, with_reference: bool) -> bool:
        """Whether the frozen base model fits too, to be the teacher if a client posts hints mid-run."""
        trainer = self.trainer
        room = self.memory.room_for_a_step(trainer, self.workers) - trainer.least_step_bytes
        is_held = trainer.holds_base_model and (with_reference or bool(self.workload.adapter_rank))
        return is_held or room >= trainer.base_model_bytes

    @property
    def version_bytes(self) -> int:
        return (
            4 * self.trainer.adapter_parameters or BYTES[self.workload.dtype] * self.workload.size.parameters
        )

    @property
    def disk_bytes(self) -> int:
        """Peak disk use: weights and training state twice, as the old stay until the new are written."""
        return 2 * (
            self.version_bytes + 12 * (self.trainer.adapter_parameters or self.workload.size.parameters)
        )


class Planner:
    def __init__(self, layout: Layout, engines: list[Engine], release_cache: bool | None) -> None:
        """`engines` are inference engines, best first. `release_cache` frees KV caches during training."""
        self.layout, self._engines, self._memory = layout, engines, Memory(layout, release_cache)

    def with_served_targets(self, size: ModelSize, options: RunOptions) -> tuple[RunOptions, list[str]]:
        """Narrow an adapter to the layers that the engine serves. Returns new options, and warnings."""
        asked = self._workload(size, options)
        engine = next(
            (each for each in self._engines if not each.objection(Workload(size, asked.dtype))), None
        )
        if not (engine and options.adapter):
            return options, []
        adapter = narrowed_to_served(size, options.adapter, engine.adaptable_layers(size))
        chosen = options.model_copy(update={"lora_config": adapter})
        served = self._workload(size, chosen)
        if served == asked or engine.objection(served):
            return options, []
        left_out = ", ".join(sorted(asked.adapter_layers - served.adapter_layers))
        return chosen, [f"the adapter leaves out {left_out}, which the {engine.name} engine cannot serve"]

    def plan(self, size: ModelSize, options: RunOptions, teacher: Teacher | None = None) -> RunPlan:
        """Choose a run's engine and divide the memory, or raise InvalidInput if the run cannot work."""
        workload, adapter = self._workload(size, options), options.adapter
        engine, warnings = self._engine_for(workload)
        layers = adapted_layers(size, adapter) if adapter else ()
        parameters = workload.adapter_rank * sum(size.linear_layers[layer] for layer in layers)
        trainer = TrainerMemory(size, options, workload.dtype, self.layout, parameters, teacher)
        workers = self._memory.plan_workers(engine.setups(workload), trainer)
        longest = max(options.max_context_length or 0, options.max_completion_length or 0)
        if workers.leaves_room_for_a_trainer and longest > workers.cache_tokens:
            warnings.append(
                f"the cache has room for only {workers.cache_tokens:,} tokens, and no sequence can be longer"
            )
        return RunPlan(self._memory, trainer, workload, workers, warnings)

    def pool_for(self, model: Model, options: RunOptions, teacher: Teacher | None = None) -> PoolSpec:
        return self.plan(model.size, options, teacher).pool_for(model)

    def pool_to_sample(self, weights: Weights) -> PoolSpec:
        workload = Workload(weights.model.size, self.layout.dtype, weights.rank, weights.layers)
        engine, warnings = self._engine_for(workload)
        for warning in warnings:
            log.warning("%s: %s", weights.model.name, warning)
        return PoolSpec(weights.model, workload, self._memory.plan_workers(engine.setups(workload), None))

    def max_staleness(self, options: RunOptions) -> int:
        # Staleness defaults to 0 on shared devices, where sampling during training would only slow it.
        return int(not self.layout.shares_devices) if options.max_staleness is None else options.max_staleness

    def _workload(self, size: ModelSize, options: RunOptions) -> Workload:
        dtype, adapter = self._dtype(options), options.adapter
        layers = frozenset(map(tail, adapted_layers(size, adapter) if adapter else ()))
        fp32_head = options.fp32_head and dtype != "float32"
        if fp32_head and HEAD in layers:
            raise InvalidInput(f"fp32_head cannot be combined with an adapter on {HEAD}")
        return Workload(size, dtype, adapter.r if adapter else 0, layers, fp32_head)

    def _dtype(self, options: RunOptions) -> DType:
        if options.bf16 is not None:
            return "bfloat16" if options.bf16 else "float32"
        # float16 redoes a backward pass on overflow, which is cheap enough only for unsharded LoRA.
        too_narrow = self.layout.dtype == "float16" and (self.layout.sharded or not options.adapter)
        return "float32" if too_narrow else self.layout.dtype

    def _engine_for(self, workload: Workload) -> tuple[Engine, list[str]]:
        objections = list[str]()
        for engine in self._engines:
            if not (objection := engine.objection(workload)):
                slower = f"the slower {engine.name} engine samples"
                return engine, [f"{slower}, because {each}" for each in objections]
            objections.append(objection)
        raise InvalidInput(objections[0])
