"""SGLang's memory on a GPU. The tests hold these sums against its own code, in both releases."""

from dataclasses import dataclass

from arbor.config.basics import BYTES, GIB
from arbor.protocol.adapter_targets import tail
from arbor.sampling.models.size import HEAD, ModelSize
from arbor.sampling.workers.engines.engine import MIN_CACHE_TOKENS, Workload

_MIB = 2**20
# The CUDA context, and what it sets aside for images.
_CONTEXT_BYTES = 0.625 * GIB
# It keeps up to five recurrent states for a running request, and one for padding.
_LEAST_STATES = 10


@dataclass(frozen=True)
class BatchLimits:
    """How much a worker does at once."""

    prefill_tokens: int
    requests: int
    # The base model takes a slot too, and a run takes two while its versions overlap.
    adapter_slots: int
    # The slots' rank cannot change later, so it has some slack for runs that come after the first.
    least_rank: int
    good_cache_tokens: int
    # Whether its reserve keeps to the floor that SGLang gives it on a large GPU.
    floor: bool = True


# The fastest first. The last has less in reserve than SGLang would ever choose itself.
LIMITS = [
    BatchLimits(8192, 512, 4, 64, good_cache_tokens=262144),
    BatchLimits(4096, 128, 4, 64, good_cache_tokens=65536),
    BatchLimits(2048, 64, 4, 64, good_cache_tokens=32768),
    BatchLimits(2048, 64, 2, 1, good_cache_tokens=2 * MIN_CACHE_TOKENS),
    BatchLimits(1024, 32, 2, 1, good_cache_tokens=MIN_CACHE_TOKENS, floor=False),
]


def reserve_bytes(limits: BatchLimits, size: ModelSize, devices: int, device_bytes: int) -> float:
    """What it leaves free for activations and CUDA graphs. The terms are those of its `memory_hook.py`."""
    graphs = 2 * limits.requests + (1536 if size.latent else 512)
    mebibytes = 512 + 1.5 * limits.prefill_tokens + 128 * devices + graphs
    return max(mebibytes * _MIB, 10 * GIB if limits.floor and device_bytes > 60 * GIB else 0)


def held_bytes(workload: Workload, slots: int, devices: int) -> float:
    """What each device holds apart from the cache and the reserve."""
    size, width = workload.size, BYTES[workload.dtype]
    # A few layers are whole on every device.
    weights = size.parameters * width * (1 if devices == 1 else 1 / devices + 0.01)
    # A slot has each kind of matrix for every layer of the model, whether that layer uses it or not.
    slot = sum(
        max(numbers for layer, numbers in size.linear_layers.items() if tail(layer) == name)
        * (1 if name == HEAD else size.layers)
        for name in workload.adapter_layers & size.layer_names
    )
    rotary_tables = 2 * 4 * size.context_length * size.head_size
    states = (_LEAST_STATES + 1) * _state_bytes(size, devices)
    return weights + slots * workload.adapter_rank * slot * width + rotary_tables + states + _CONTEXT_BYTES


def token_bytes(workload: Workload, devices: int) -> float:
    """With recurrent layers, as much memory again goes to their states."""
    return _key_value_bytes(workload, devices) * (2 if workload.size.recurrent_state else 1)


def recurrent_states(workload: Workload, cache_tokens: int, devices: int) -> int:
    share = cache_tokens * _key_value_bytes(workload, devices)
    return _LEAST_STATES + int(share / _state_bytes(workload.size, devices))


def _key_value_bytes(workload: Workload, devices: int) -> float:
    size = workload.size
    # Devices that outnumber the key heads each have a copy of one, and all have the whole of a latent.
    in_a_layer = size.latent or 2 * max(1, size.key_heads // devices) * size.head_size
    return max(1, size.attention_layers) * in_a_layer * BYTES[workload.dtype]


def _state_bytes(size: ModelSize, devices: int) -> float:
    return 4 * size.recurrent_state / devices
