"""Arbor's own worker, in `arbor/worker/`. It runs wherever torch does."""

import logging
from dataclasses import replace
from pathlib import Path

from arbor.config.basics import BYTES, CACHE_TOKENS_PER_STATE, GIB, WITHOUT_THE_HUB, WORKER_KEY_VARIABLE
from arbor.config.server import InferenceConfig
from arbor.errors import InvalidInput
from arbor.processes.devices import Layout
from arbor.processes.sites import HostAndPort, python
from arbor.protocol.adapter_files import EXPERTS
from arbor.protocol.adapter_targets import tail
from arbor.sampling.workers.engines.engine import (
    MIN_CACHE_TOKENS,
    Engine,
    Setup,
    WorkerCommand,
    WorkerPlan,
    Workload,
)

log = logging.getLogger(__name__)

# Default limits on the KV cache: its share of a GPU with one copy of the weights, or else of memory.
_CACHE_SHARE_OF_A_GPU, _CACHE_SHARE_OF_MEMORY, _MAX_CACHE_TOKENS = 0.5, 0.125, 2**18
# The tokens in one prefill pass on a GPU. In smaller passes, the GPU would wait for Python.
_LARGE_PREFILL = 8192
_ANY_RANK = 2**31
# Memory for each cached token: each of the 256 running sequences has a 4-byte index for it.
_TABLE_BYTES_PER_TOKEN = 4 * 256


class Builtin(Engine):
    name = "builtin"
    shares_the_trainers_layers = True

    def __init__(self, config: InferenceConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        if config.tensor_parallel > 1:
            raise InvalidInput("inference.tensor_parallel needs SGLang; `arbor doctor` says what to install")

    @classmethod
    def suits(cls, config: InferenceConfig, layout: Layout) -> bool:
        return config.tensor_parallel == 1

    def warn_of_unused_settings(self) -> None:
        if unused := [key for key in ("command", "args", "release_cache") if getattr(self._config, key)]:
            log.warning("The built-in worker is in use, so inference.%s has no effect", ", ".join(unused))

    def setups(self, workload: Workload) -> list[Setup]:
        size, width, device = workload.size, BYTES[workload.dtype], self._layout.device
        weights = size.weight_bytes(workload.dtype)
        # On a CPU the worker keeps a second copy of unquantised weights, laid out for its kernels.
        packed = (size.parameters - size.in_4_bits) * width if device == "cpu" else 0
        # Later runs may adapt any layers but the experts, whose adapters are far larger.
        layers = (size.layer_names - {EXPERTS}) | workload.adapter_layers
        adapter = workload.adapter_rank * sum(
            n for name, n in size.linear_layers.items() if tail(name) in layers
        )
        # Budget five copies of an adapter: old and new versions overlap, and decoding keeps its own copies.
        fixed = weights + packed + size.unpacking_bytes(workload.dtype) + 5 * adapter * width
        fixed += (2.5 if device == "cuda" else 0.5) * GIB
        token = size.keys_and_values * width + (_TABLE_BYTES_PER_TOKEN if device == "cuda" else 0)
        # Add each token's share of recurrent state: 4 bytes per float32, plus 1 for copies in a forward pass.
        token += 5 * size.recurrent_state // CACHE_TOKENS_PER_STATE
        lends = self._layout.lenders and not workload.replaces_weights
        share = _CACHE_SHARE_OF_MEMORY
        if device == "cuda" and (lends or not self._layout.shares_devices):
            share = _CACHE_SHARE_OF_A_GPU
        default = min(self._layout.worker_memory * share / token, _MAX_CACHE_TOKENS)
        most = self._config.max_total_tokens or max(default, MIN_CACHE_TOKENS, workload.context)
        serves = replace(workload, adapter_rank=_ANY_RANK, adapter_layers=layers)
        lean = Setup(self, serves, fixed, token, most_cache_tokens=most, lent_bytes=weights if lends else 0)
        fast = replace(
            lean,
            fixed_bytes=fixed + _LARGE_PREFILL * size.fused_layer_activations * width,
            good_cache_tokens=int(min(2 * _LARGE_PREFILL, most)),
            flags=("--chunked-prefill-size", str(_LARGE_PREFILL)),
        )
        return [fast, lean] if device == "cuda" else [lean]

    def command(
        self, model: Path, plan: WorkerPlan, address: HostAndPort, key: str, scratch: Path
    ) -> WorkerCommand:
        host, port = address
        flags = ["--device", self._layout.device, "--model-path", str(model)]
        flags += ["--dtype", plan.setup.serves.dtype, "--host", host, "--port", str(port)]
        flags += ["--enable-fp32-lm-head"] if plan.setup.serves.fp32_head else []
        if quantization := plan.setup.serves.size.quantization:
            flags += ["--quantization", quantization]
        flags += ["--lend-weights"] if plan.setup.lent_bytes else []
        flags += plan.setup.flags
        flags += ["--max-total-tokens", str(plan.cache_tokens)]
        return WorkerCommand(python("arbor.worker", *flags), {WORKER_KEY_VARIABLE: key} | WITHOUT_THE_HUB)
