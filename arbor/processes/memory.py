"""Whether a run fits, and how a GPU is split between a trainer and a worker. All figures are estimates."""

import math
from dataclasses import dataclass

from arbor.config.run import RunOptions
from arbor.config.server import DType
from arbor.errors import InvalidInput
from arbor.processes.devices import Layout

GIB = 2**30

# Per process, beyond its tensors: the CUDA context, kernels' workspace, a chunk of logits, CUDA graphs.
_TRAINER_OVERHEAD = {"cuda": 1.5 * GIB, "cpu": 0.5 * GIB, "mps": 0.5 * GIB}
_WORKER_OVERHEAD = {"cuda": 2.5 * GIB, "cpu": 0.5 * GIB, "mps": 0.5 * GIB}
_USABLE = 0.95
MIN_CACHE_TOKENS = 4096
# With less room than this, it is worth giving the cache up during steps to have a larger one between them.
_GOOD_CACHE_TOKENS = 32768

# SGLang sets aside this many adapters of at least this rank when it starts.
ADAPTER_SLOTS = 4
MIN_ADAPTER_SLOT_RANK = 64


@dataclass(frozen=True)
class ModelSize:
    """In numbers, not bytes."""

    parameters: int
    layers: int
    hidden: int
    intermediate: int
    cache_per_token: int
    adapter_per_rank: int
    # The parameters outside the layers: the embeddings and the head.
    outer: int = 0


@dataclass(frozen=True)
class Share:
    """How a worker lives beside a trainer."""

    cache_tokens: int | None = None
    # Whether the cache is given up during each step.
    releases: bool = False
    # The largest cache that could stay during a step.
    spare_tokens: float = math.inf

    def suits(self, need: "Share") -> bool:
        """Whether a worker that was started with this share leaves room for another run's steps."""
        if self.releases or need.releases:
            return self.releases
        return (self.cache_tokens or math.inf) <= need.spare_tokens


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


def _worker_bytes(model: ModelSize, dtype: DType, layout: Layout, rank: int = 0) -> float:
    """What one of a worker's devices holds, apart from the cache."""
    slots = (
        ADAPTER_SLOTS * max(rank, MIN_ADAPTER_SLOT_RANK) if rank and layout.engine == "sglang" else 2 * rank
    )
    # On a CPU, the built-in worker keeps a second copy of the weights, laid out for its kernels.
    copies = 2 if (layout.engine, layout.device) == ("builtin", "cpu") else 1
    weights = (copies * model.parameters + slots * model.adapter_per_rank) * _bytes(dtype)
    return weights / _width(layout) + _WORKER_OVERHEAD[layout.device]


def _token_bytes(model: ModelSize, dtype: DType, layout: Layout) -> float:
    return model.cache_per_token * _bytes(dtype) / _width(layout)


def _width(layout: Layout) -> int:
    return max(1, len(layout.workers[0]))


def check_workers_fit(model: ModelSize, dtype: DType, layout: Layout, rank: int = 0) -> None:
    need = _worker_bytes(model, dtype, layout, rank) + MIN_CACHE_TOKENS * _token_bytes(model, dtype, layout)
    gpus = [gpu for gpus in layout.workers for gpu in gpus]
    need *= 1 if gpus else len(layout.workers)
    advice = ["raise inference.tensor_parallel"] if gpus else []
    _require({"sampling": need}, _capacity(layout, gpus), advice)


def plan_memory(
    model: ModelSize, options: RunOptions, dtype: DType, layout: Layout, release: bool | None
) -> Share:
    """Refuse a run that cannot fit. `release` forces the choice of whether the cache is released."""
    rank = options.adapter.r if options.adapter else 0
    check_workers_fit(model, dtype, layout, rank)
    resident: float
    resident, activations = trainer_bytes(model, options, dtype, layout.ranks if layout.sharded else 1)
    resident += _TRAINER_OVERHEAD[layout.device]
    worker, token = _worker_bytes(model, dtype, layout, rank), _token_bytes(model, dtype, layout)
    capacity, advice = _capacity(layout, layout.training_gpus), _advice(options, layout)
    can_release = layout.engine == "sglang" and release is not False

    # Without GPUs, every process draws on the same memory.
    ranks, workers = (
        (1, int(layout.shares_devices)) if layout.device == "cuda" else (layout.ranks, len(layout.workers))
    )
    needs = {
        "weights and optimizer": ranks * resident,
        "activations": ranks * activations,
        "sampling": workers * worker,
    }
    if layout.device != "cuda" or not layout.shares_devices:
        _require(needs, capacity, advice)
        return Share(releases=can_release and bool(release))

    between_steps = capacity - resident - worker
    during_steps = between_steps - activations
    releases = can_release and (bool(release) or during_steps < _GOOD_CACHE_TOKENS * token)
    # A released cache can use the room that activations take during a step.
    needs["sampling"] += max(0, MIN_CACHE_TOKENS * token - (activations if releases else 0))
    _require(needs, capacity, advice)
    # Rollouts longer than a micro-batch need more than was estimated, so some room stays free.
    room = between_steps if releases else during_steps
    return Share(
        max(MIN_CACHE_TOKENS, int(room * (0.9 if releases else 0.5) / token)), releases, during_steps / token
    )


def _capacity(layout: Layout, gpus: list[int]) -> float:
    return _USABLE * min((layout.hardware.gpus[gpu].memory for gpu in gpus), default=layout.hardware.memory)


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
