"""Plans a run on this server's devices: its engine, precision, cache and micro-batches."""

import copy
import logging
from contextlib import suppress
from dataclasses import dataclass, replace

from arbor.config.basics import BYTES, DType
from arbor.config.run import RunOptions
from arbor.errors import InvalidInput
from arbor.processes.devices import Layout
from arbor.protocol.adapter_files import EXPERTS
from arbor.protocol.adapter_targets import tail
from arbor.runs.planning.memory import FAIR_CACHE_TOKENS, DoesNotFit, Memory
from arbor.runs.planning.targets import adapted_layers, narrowed_to_served, wants_experts, with_experts
from arbor.runs.planning.trainer_memory import MicroBatches, TrainerMemory
from arbor.sampling.helpers import Helpers
from arbor.sampling.models.model import Model, Weights
from arbor.sampling.models.size import HEAD, ModelSize
from arbor.sampling.workers.engines.engine import Engine, WorkerPlan, Workload
from arbor.sampling.workers.pool_spec import PoolSpec
from arbor.store.records import Teacher

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HelperPlan:
    # The helpers that the policy's own workers serve, and the workers of the others.
    guests: tuple[Weights, ...] = ()
    pools: tuple[PoolSpec, ...] = ()

    @property
    def bytes(self) -> float:
        return sum(pool.plan.bytes_between_steps for pool in self.pools)


@dataclass(frozen=True)
class RunPlan:
    memory: Memory
    helpers: HelperPlan
    trainer: TrainerMemory
    workload: Workload
    workers: WorkerPlan
    warnings: list[str]
    # Why rollouts as long as the options allow do not fit, if they do not.
    shortage: str = ""

    def pool_for(self, model: Model) -> PoolSpec:
        workload, room = (
            self.workload.with_adapters_of(self.helpers.guests),
            self.memory.room_beside(self.trainer),
        )
        return PoolSpec(model, workload, self.workers, room, self.helpers.pools)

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
    def is_roomy(self) -> bool:
        """Whether both the cache and the micro-batches are large enough for a fair speed."""
        trainer, workers = self.trainer, self.workers
        wanted = max(FAIR_CACHE_TOKENS, trainer.options.max_context_length or 0)
        return (
            workers.cache_tokens >= int(min(wanted, workers.setup.most_cache_tokens))
            and self.memory.room_for_a_step(trainer, workers) >= trainer.good_step_bytes
        )

    @property
    def waiting_bytes(self) -> float:
        """The main memory in which a rank keeps the longest rollout's keys, values and their gradients."""
        return self.trainer.waiting_bytes(self.micro_batches_beside(self.workers))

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
        self._helpers = HelperPlan()

    def beside(self, helpers: Helpers, options: RunOptions) -> "Planner":
        """A planner whose plans make room for these helpers."""
        pools = (self._pool_for_helpers(*each, options) for each in helpers.by_other_model.items())
        planner = copy.copy(self)
        planner._helpers = HelperPlan(tuple(helpers.guests), tuple(pools))
        return planner

    def _pool_for_helpers(self, model: Model, helpers: list[Weights], options: RunOptions) -> PoolSpec:
        context = min(model.context_length, options.max_context_length or 0)
        workload = Workload(model.size, self.layout.dtype, context=context).with_adapters_of(helpers)
        for engine in self._engines:
            if not (objection := engine.objection(workload)):
                return PoolSpec(model, workload, self._memory.plan_helper(engine.setups(workload)))
        raise InvalidInput(f"helpers: {objection}")

    def with_served_targets(
        self, size: ModelSize, options: RunOptions, teacher: Teacher | None = None
    ) -> tuple[RunOptions, list[str]]:
        """Fit a new adapter to the engine's layers and to the memory. Returns new options, and warnings."""
        if not (asked := options.adapter):
            return options, []
        asks_for_experts = wants_experts(asked) and bool(size.experts or EXPERTS in size.layer_names)
        wanted = self._workload(size, options).adapter_layers | ({EXPERTS} if asks_for_experts else set())
        for engine in self._engines:
            served = engine.adaptable_layers(size)
            narrowed = narrowed_to_served(size, asked, served)
            choices = [with_experts(narrowed)] if asks_for_experts and EXPERTS in served else []
            for adapter in [*choices, narrowed]:
                chosen = options if adapter == asked else options.model_copy(update={"lora_config": adapter})
                with suppress(InvalidInput):
                    plan = self._plan(size, chosen, teacher)
                    if plan.workers.setup.engine is engine and (adapter == narrowed or plan.is_roomy):
                        return chosen, _left_out(wanted - plan.workload.adapter_layers, served, engine)
        return options, []

    def plan(self, size: ModelSize, options: RunOptions, teacher: Teacher | None = None) -> RunPlan:
        """Choose a run's engine and divide the memory, or raise InvalidInput if the run cannot work."""
        try:
            return self._plan(size, options, teacher)
        except DoesNotFit as error:
            raise InvalidInput(f"{error}{self.advice_to_quantise(size, options, teacher)}") from None

    def advice_to_quantise(
        self, size: ModelSize, options: RunOptions, teacher: Teacher | None = None, context: int = 0
    ) -> str:
        """A sentence to follow a refusal, if the run and rollouts of `context` tokens fit in 4 bits."""
        with suppress(InvalidInput):
            if (
                options.adapter
                and self._plan(size.quantised("nf4"), options, teacher).workload.context >= context
            ):
                return " It would fit in 4 bits, with quantization: nf4."
        return ""

    def _plan(self, size: ModelSize, options: RunOptions, teacher: Teacher | None) -> RunPlan:
        workload = self._workload(size, options)
        if self.layout.sharded and (workload.size.quantization or (teacher and teacher.quantization)):
            raise InvalidInput("weights in 4 bits cannot be sharded; turn off training.fsdp")
        if workload.size.quantization and size.has_mamba_1:
            raise InvalidInput("quantization: layers of Mamba 1 cannot compute in 4 bits")
        layers = adapted_layers(size, options.adapter) if options.adapter else ()
        parameters = workload.adapter_rank * sum(size.linear_layers[layer] for layer in layers)
        adapts_experts = EXPERTS in workload.adapter_layers
        trainer = TrainerMemory(
            workload.size, options, workload.dtype, self.layout, parameters, teacher, adapts_experts
        )
        longest, shortage = max(options.max_context_length or 0, options.max_completion_length or 0), ""
        if longest := min(longest, size.context_length or longest):
            try:
                return self._plan_for_rollouts(longest, workload, trainer)
            except DoesNotFit as error:
                shortage = str(error)
        workers, warnings = self._workers_for(workload, trainer)
        warnings += [f"rollouts of {longest:,} tokens may fail, because {shortage}"] if shortage else []
        return RunPlan(self._memory, self._helpers, trainer, workload, workers, warnings, shortage)

    def _plan_for_rollouts(self, tokens: int, workload: Workload, trainer: TrainerMemory) -> RunPlan:
        workload, trainer = replace(workload, context=tokens), replace(trainer, context=tokens)
        plan = RunPlan(self._memory, self._helpers, trainer, workload, *self._workers_for(workload, trainer))
        self._memory.require_room_for_keys(plan.waiting_bytes, trainer, plan.workers)
        return plan

    def pool_for(self, model: Model, options: RunOptions, teacher: Teacher | None = None) -> PoolSpec:
        return self.plan(model.size, options, teacher).pool_for(model)

    def pool_to_sample(self, weights: Weights) -> PoolSpec:
        workload = Workload(weights.model.size, self.layout.dtype).with_adapters_of(
            [weights, *self._helpers.guests]
        )
        workers, warnings = self._workers_for(workload, None)
        for warning in warnings:
            log.warning("%s: %s", weights.model.name, warning)
        return PoolSpec(weights.model, workload, workers, helpers=self._helpers.pools)

    def max_staleness(self, options: RunOptions) -> int:
        # Staleness defaults to 0 on shared devices, where sampling during training would only slow it.
        return int(not self.layout.shares_devices) if options.max_staleness is None else options.max_staleness

    def _workload(self, size: ModelSize, options: RunOptions) -> Workload:
        dtype, adapter = self._dtype(options), options.adapter
        layers = frozenset(map(tail, adapted_layers(size, adapter) if adapter else ()))
        fp32_head = options.fp32_head and dtype != "float32"
        if fp32_head and HEAD in layers:
            raise InvalidInput(f"fp32_head cannot be combined with an adapter on {HEAD}")
        size = size.quantised(options.quantization)
        return Workload(
            size, dtype, adapter.r if adapter else 0, layers, fp32_head, replaces_weights=not adapter
        )

    def _dtype(self, options: RunOptions) -> DType:
        if options.bf16 is not None:
            return "bfloat16" if options.bf16 else "float32"
        # float16 redoes a backward pass on overflow, which is cheap enough only for unsharded LoRA.
        too_narrow = self.layout.dtype == "float16" and (self.layout.sharded or not options.adapter)
        return "float32" if too_narrow else self.layout.dtype

    def _workers_for(self, workload: Workload, trainer: TrainerMemory | None) -> tuple[WorkerPlan, list[str]]:
        """Plan the first engine that serves the workload and fits. Warns if that is a slower one."""
        objections, shortage = list[str](), None
        workload = workload.with_adapters_of(self._helpers.guests)
        for engine in self._engines:
            if objection := engine.objection(workload):
                objections.append(objection)
                continue
            try:
                setups = [setup.beside_helpers(self._helpers.bytes) for setup in engine.setups(workload)]
                workers = self._memory.plan_workers(setups, trainer)
            except DoesNotFit as error:
                objections.append(f"the {engine.name} engine does not fit in memory")
                shortage = error
                continue
            return workers, [
                f"the slower {engine.name} engine samples, because {each}" for each in objections
            ]
        raise shortage or InvalidInput(objections[0])


def _left_out(layers: frozenset[str], served: frozenset[str], engine: Engine) -> list[str]:
    """Warnings of the layers that an adapter was asked for but does not get."""
    warnings = []
    if unserved := ", ".join(sorted(layers - served)):
        warnings.append(f"the adapter leaves out {unserved}, which the {engine.name} engine cannot serve")
    if layers & served:
        warnings.append(
            "the adapter leaves out the experts, which would leave too little memory; "
            f"lower lora_config.r, or name {EXPERTS} in its target_modules"
        )
    return warnings
