"""Estimates of SGLang's memory on a GPU. Tests check them against the code of both supported releases."""

from dataclasses import dataclass

from arbor.config.basics import BYTES, GIB
from arbor.protocol.adapter_files import EXPERTS
from arbor.protocol.adapter_targets import tail
from arbor.sampling.models.size import HEAD, ModelSize
from arbor.sampling.workers.engines.engine import MIN_CACHE_TOKENS, Workload

_MIB = 2**20
# The memory of the CUDA context, plus what SGLang sets aside for processing images.
_CONTEXT_BYTES = 0.625 * GIB
# The fewest states of recurrent (Mamba-like) layers to budget for. SGLang keeps up to five per request.
_LEAST_STATES = 10
# SGLang keeps the `down` matrix of the experts' first projection twice, and also reserves their targets in
# the shared experts and the dense layers. Both together add less than half to an adapter on the experts.
_EXPERTS_FACTOR = 1.5


@dataclass(frozen=True)
class BatchLimits:
    """Limits on how much an SGLang worker does at once. Higher limits are faster and take more memory."""

    prefill_tokens: int
    requests: int
    # SGLang's `--max-loras-per-batch`. The base model counts as one, and a run as two while it swaps weights.
    adapter_slots: int
    # The lowest LoRA rank to make room for. SGLang cannot raise it later, for a run with a larger adapter.
    least_rank: int
    good_cache_tokens: int
    # Whether to leave at least the 10 GiB free that SGLang itself would reserve on a large GPU.
    floor: bool = True


# Batch limits to try until the model fits, fastest first. The last leaves less memory free than SGLang would.
LIMITS = [
    BatchLimits(8192, 512, 4, 64, good_cache_tokens=262144),
    BatchLimits(4096, 128, 4, 64, good_cache_tokens=65536),
    BatchLimits(2048, 64, 4, 64, good_cache_tokens=32768),
    BatchLimits(2048, 64, 2, 1, good_cache_tokens=2 * MIN_CACHE_TOKENS),
    BatchLimits(1024, 32, 2, 1, good_cache_tokens=MIN_CACHE_TOKENS, floor=False),
]


def reserve_bytes(limits: BatchLimits, size: ModelSize, devices: int, device_bytes: int) -> float:
    """The memory that SGLang leaves free for activations and CUDA graphs, as in its `memory_hook.py`."""
    graphs = 2 * limits.requests + (1536 if size.latent else 512)
    mebibytes = 512 + 1.5 * limits.prefill_tokens + 128 * devices + graphs
    return max(mebibytes * _MIB, 10 * GIB if limits.floor and device_bytes > 60 * GIB else 0)


def held_bytes(workload: Workload, slots: int, devices: int) -> float:
    """The memory that SGLang holds on each device, apart from its cache and its reserve for activations."""
    size, width = workload.size, BYTES[workload.dtype]
    # Tensor parallelism divides the weights, but about 1% of them are copied whole to every device.
    weights = size.parameters * width * (1 if devices == 1 else 1 / devices + 0.01)
    # One adapter's size per unit of rank. SGLang reserves each target in every layer, even if it is absent.
    slot = sum(
        max(numbers for layer, numbers in size.linear_layers.items() if tail(layer) == name)
        * (1 if name == HEAD else size.layers)
        * (_EXPERTS_FACTOR if name == EXPERTS else 1)
        for name in workload.adapter_layers & size.layer_names
    )
    rotary_tables = 2 * 4 * size.context_length * size.head_size
    states = (_LEAST_STATES + 1) * _state_bytes(size, devices)  # SGLang keeps a spare recurrent state.
    return weights + slots * workload.adapter_rank * slot * width + rotary_tables + states + _CONTEXT_BYTES


def token_bytes(workload: Workload, devices: int) -> float:
    """The memory for each cached token. Models with recurrent layers take as much again for their states."""
    return _key_value_bytes(workload, devices) * (2 if workload.size.recurrent_state else 1)


def recurrent_states(workload: Workload, cache_tokens: int, devices: int) -> int:
    share = cache_tokens * _key_value_bytes(workload, devices)
    return _LEAST_STATES + int(share / _state_bytes(workload.size, devices))


def _key_value_bytes(workload: Workload, devices: int) -> float:
    size = workload.size
    # Each device holds at least one key head, and latent attention's cache is not divided among devices.
    in_a_layer = size.latent or 2 * max(1, size.key_heads // devices) * size.head_size
    return max(1, size.attention_layers) * in_a_layer * BYTES[workload.dtype]


def _state_bytes(size: ModelSize, devices: int) -> float:
    return 4 * size.recurrent_state / devices
