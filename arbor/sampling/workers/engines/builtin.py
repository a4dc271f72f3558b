"""Arbor's own worker, in `arbor/worker/`. It runs wherever torch does."""

import logging
from dataclasses import replace
from pathlib import Path

from arbor.config.server import InferenceConfig
from arbor.errors import InvalidInput
from arbor.processes.devices import Layout
from arbor.processes.memory import GIB, WorkerMemory
from arbor.processes.sites import HostAndPort, python
from arbor.sampling.workers.engines.engine import Engine, WorkerCommand
from arbor.sampling.workers.pool_spec import PoolSpec

log = logging.getLogger(__name__)

# Where nothing else limits the cache, it gets this share of the device's memory, up to so many tokens.
_CACHE_SHARE_OF_MEMORY, _MAX_CACHE_TOKENS = 0.125, 2**18
_ANY_RANK = 2**31


class Builtin(Engine):
    name = "builtin"

    def __init__(self, config: InferenceConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        if config.tensor_parallel > 1:
            raise InvalidInput("inference.tensor_parallel needs SGLang; `arbor doctor` says what to install")
        if unused := [key for key in ("command", "args", "release_cache") if getattr(config, key)]:
            log.warning("The built-in worker is in use, so inference.%s has no effect", ", ".join(unused))

    @classmethod
    def suits(cls, config: InferenceConfig, layout: Layout) -> bool:
        return True

    def memory(self, adapter_rank: int) -> WorkerMemory:
        return WorkerMemory(
            # On a CPU it keeps a second copy, laid out for its kernels.
            weight_copies=2 if self._layout.device == "cpu" else 1,
            # A new version is loaded before the old one goes.
            total_adapter_rank=2 * adapter_rank,
            overhead_bytes=(2.5 if self._layout.device == "cuda" else 0.5) * GIB,
            can_release_cache=False,
        )

    def offer(self, need: PoolSpec) -> PoolSpec:
        return replace(need, adapter_rank=_ANY_RANK)

    def command(self, spec: PoolSpec, address: HostAndPort, key: str, scratch: Path) -> WorkerCommand:
        host, port = address
        flags = ["--device", self._layout.device, "--model-path", str(spec.model.folder.path)]
        flags += ["--dtype", spec.dtype, "--host", host, "--port", str(port), "--api-key", key]
        flags += ["--max-total-tokens", str(self._cache_limit(spec) or self._default_cache_tokens(spec))]
        return WorkerCommand(python("arbor.worker", *flags))

    def _default_cache_tokens(self, spec: PoolSpec) -> int:
        memory = self._layout.device_memory([gpu for gpus in self._layout.workers for gpu in gpus])
        tokens = memory * _CACHE_SHARE_OF_MEMORY / spec.model.size.cache_bytes_per_token(spec.dtype)
        return min(int(tokens), _MAX_CACHE_TOKENS)
