"""Whether a run fits, and how a GPU is split between a trainer and a worker. All figures are estimates."""

import math
from dataclasses import dataclass

from arbor.config.basics import DType
from arbor.config.run import RunOptions
from arbor.errors import InvalidInput
from arbor.processes.devices import Layout

GIB = 2**30

# For each rank, beyond its tensors: the CUDA context, kernels' workspace, a chunk of logits.
_TRAINER_OVERHEAD = {"cuda": 1.5 * GIB, "cpu": 0.5 * GIB, "mps": 0.5 * GIB}
_USABLE = 0.95
MIN_CACHE_TOKENS = 4096
# With less room than this, it is worth giving the cache up during steps to have a larger one between them.
_GOOD_CACHE_TOKENS = 32768


@dataclass(frozen=True)
class ModelSize:
    """Counts of numbers, whose bytes depend on the dtype."""

    parameters: int
    layers: int
    hidden: int
    intermediate: int
    cache_per_token: int
    adapter_per_rank: int
    # The parameters outside the layers: the embeddings and the head.
    outer: int = 0

    def cache_bytes_per_token(self, dtype: DType) -> int:
        return self.cache_per_token * _bytes(dtype)


@dataclass(frozen=True)
class WorkerMemory:
    """What an engine's worker holds, apart from its KV cache."""

    weight_copies: int
    # The ranks of all the adapters that it has room for, added up.
    total_adapter_rank: int
    # Beyond its tensors, on each device: the CUDA context, kernels' workspace, CUDA graphs.
    overhead_bytes: float
    can_release_cache: bool


@dataclass(frozen=True)
class CacheBudget:
    """How large a worker's KV cache may be, given a trainer on the same device."""

    tokens: int | None = None
    released_during_steps: bool = False
    # The largest cache that could stay in memory during a step.
    spare_tokens: float = math.inf

    def suits(self, need: "CacheBudget") -> bool:
        """Whether a worker that was started with this budget leaves room for another run's steps."""
        if self.released_during_steps or need.released_during_steps:
            return self.released_during_steps
        return (self.tokens or math.inf) <= need.spare_tokens


def _bytes(dtype: DType) -> int:
    return 2 if dtype == "bfloat16" else 4


def trainer_bytes(model: ModelSize, options: RunOptions, dtype: DType, shards: int = 1) -> tuple[int, int]:
    """What one rank holds between steps, and what it needs on top during one."""
    width, part = _bytes(dtype), model.parameters // shards
    # A sharded model is gathered a layer at a time, with the next on its way.
    gathered = model.outer + 2 * (model.parameters - model.outer) // model.layers if shards > 1 else 0
    # Each trained number has an fp32 weight, a gradient, AdamW's two moments, and with `beta` a reference.
    if options.adapter:
        adapter = model.adapter_per_rank * options.adapter.r * (20 if options.beta else 16)
        resident, copies = part * width + adapter, gathered * width
    else:
        resident = part * (16 + (width if options.beta else 0))
        # What is gathered has a gradient, which is then summed in fp32.
        copies = gathered * (2 * width + 4) or (model.parameters * width if dtype == "bfloat16" else 0)
    layer = (10 * model.hidden + 4 * model.intermediate) * width
    per_token = (
        model.layers * model.hidden * 4 + layer if options.gradient_checkpointing else model.layers * layer
    )
    return resident, copies + options.micro_batch_tokens * per_token


def _worker_bytes(model: ModelSize, dtype: DType, layout: Layout, worker: WorkerMemory) -> float:
    """What one of a worker's devices holds, apart from the cache."""
    numbers = worker.weight_copies * model.parameters + worker.total_adapter_rank * model.adapter_per_rank
    return numbers * _bytes(dtype) / _tensor_parallel(layout) + worker.overhead_bytes


def _token_bytes(model: ModelSize, dtype: DType, layout: Layout) -> float:
    return model.cache_bytes_per_token(dtype) / _tensor_parallel(layout)


def _tensor_parallel(layout: Layout) -> int:
    return max(1, len(layout.workers[0]))


def check_workers_fit(model: ModelSize, dtype: DType, layout: Layout, worker: WorkerMemory) -> None:
    need = _worker_bytes(model, dtype, layout, worker) + MIN_CACHE_TOKENS * _token_bytes(model, dtype, layout)
    gpus = [gpu for gpus in layout.workers for gpu in gpus]
    need *= 1 if gpus else len(layout.workers)
    advice = ["raise inference.tensor_parallel"] if gpus else []
    _require({"sampling": need}, _capacity(layout, gpus), advice)


def plan_memory(
    model: ModelSize,
    options: RunOptions,
    dtype: DType,
    layout: Layout,
    worker: WorkerMemory,
    release: bool | None,
) -> CacheBudget:
    """Refuse a run that cannot fit. `release` forces the choice of whether the cache is released."""
    check_workers_fit(model, dtype, layout, worker)
    resident: float
    resident, activations = trainer_bytes(model, options, dtype, layout.ranks if layout.sharded else 1)
    resident += _TRAINER_OVERHEAD[layout.device]
    sampling, token = _worker_bytes(model, dtype, layout, worker), _token_bytes(model, dtype, layout)
    capacity, advice = _capacity(layout, layout.training_gpus), _advice(options, layout)
    can_release = worker.can_release_cache and release is not False

    # Without GPUs, every process draws on the same memory.
    ranks, workers = (
        (1, int(layout.shares_devices)) if layout.device == "cuda" else (layout.ranks, len(layout.workers))
    )
    needs = {
        "weights and optimizer": ranks * resident,
        "activations": ranks * activations,
        "sampling": workers * sampling,
    }
    if layout.device != "cuda" or not layout.shares_devices:
        _require(needs, capacity, advice)
        return CacheBudget(released_during_steps=can_release and bool(release))

    between_steps = capacity - resident - sampling
    during_steps = between_steps - activations
    releases = can_release and (bool(release) or during_steps < _GOOD_CACHE_TOKENS * token)
    # A released cache can use the room that activations take during a step.
    needs["sampling"] += max(0, MIN_CACHE_TOKENS * token - (activations if releases else 0))
    _require(needs, capacity, advice)
    # Rollouts longer than a micro-batch need more than was estimated, so some room stays free.
    room = between_steps if releases else during_steps
    return CacheBudget(
        max(MIN_CACHE_TOKENS, int(room * (0.9 if releases else 0.5) / token)), releases, during_steps / token
    )


def _capacity(layout: Layout, gpus: list[int]) -> float:
    return _USABLE * layout.device_memory(gpus)


def _advice(options: RunOptions, layout: Layout) -> list[str]:
    advice = [] if options.adapter else ["train an adapter (lora: true)"]
    advice += [] if options.gradient_checkpointing else ["set gradient_checkpointing: true"]
    advice += ["lower micro_batch_tokens"]
    if layout.device == "cuda":
        advice += ["give training more GPUs" + ("" if layout.sharded else " with training.fsdp: true")]
    if layout.device == "cuda" and layout.shares_devices:
        advice += ["give training and inference separate GPUs"]
    return advice


def _require(needs: dict[str, float], capacity: float, advice: list[str]) -> None:
    if sum(needs.values()) > capacity:
        parts = ", ".join(f"{amount / GIB:.1f} for {name}" for name, amount in needs.items() if amount)
        remedies = ", or ".join([*advice, "use a smaller model"])
        raise InvalidInput(
            f"this does not fit: it needs about {sum(needs.values()) / GIB:.1f} GiB on one device "
            f"({parts}), and {capacity / GIB:.1f} GiB is usable. To make it fit: {remedies}."
        )
