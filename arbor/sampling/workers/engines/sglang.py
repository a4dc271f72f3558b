"""SGLang, for NVIDIA GPUs."""

import importlib.util
import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import llguidance

from arbor.config.server import InferenceConfig
from arbor.errors import InvalidInput
from arbor.processes.devices import Layout
from arbor.processes.memory import GIB, WorkerMemory
from arbor.processes.sites import LOOPBACK, HostAndPort, python
from arbor.sampling.workers.engines import sglang_adapters
from arbor.sampling.workers.engines.engine import Engine, WorkerCommand
from arbor.sampling.workers.pool_spec import PoolSpec
from arbor.store.adapters import SavedAdapter
from arbor.store.weights import Shapes

# SGLang sets aside memory for this many adapters when it starts.
_ADAPTER_SLOTS = 4
# The slots' rank cannot change later, so it gets some slack for runs that come after the first.
_MIN_SLOT_RANK = 64


def _slot_rank(adapter_rank: int) -> int:
    return adapter_rank and max(adapter_rank, _MIN_SLOT_RANK)


def _own_llguidance(scratch: Path) -> str:
    """A folder for SGLang's import path. Another release than the trainer's may allow other tokens."""
    folder = scratch.with_name("sglang-imports")
    folder.mkdir(exist_ok=True)
    package = Path(llguidance.__file__).parent
    for part in [package, *package.parent.glob("llguidance-*.dist-info")]:
        with suppress(FileExistsError):
            (folder / part.name).symlink_to(part)
    return str(folder)


class SGLang(Engine):
    name = "sglang"

    def __init__(self, config: InferenceConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        if not self.is_installed(config):
            raise InvalidInput(
                "inference.engine is sglang, but SGLang is not installed: install Arbor's extra `sglang`, "
                "or point inference.command at another environment"
            )
        program, *self._arguments = config.command or python("sglang.launch_server")
        self._program = os.path.expanduser(program)  # noqa: PTH111 (pathlib raises for an unknown user)
        if not shutil.which(self._program):
            raise InvalidInput(f"inference.command: {program} is not a program")

    @staticmethod
    def is_installed(config: InferenceConfig) -> bool:
        return bool(config.command or importlib.util.find_spec("sglang"))

    @classmethod
    def suits(cls, config: InferenceConfig, layout: Layout) -> bool:
        return layout.device == "cuda" and cls.is_installed(config)

    @property
    def needs_router(self) -> bool:
        return True

    @property
    def why_seeds_are_ignored(self) -> str | None:
        # Outside that mode SGLang ignores a seed, or dies of it, so none is sent.
        if "--enable-deterministic-inference" in [*self._arguments, *self._config.args]:
            return None
        return "seed has no effect on SGLang unless inference.args has --enable-deterministic-inference"

    def memory(self, adapter_rank: int) -> WorkerMemory:
        return WorkerMemory(
            weight_copies=1,
            total_adapter_rank=_ADAPTER_SLOTS * _slot_rank(adapter_rank),
            overhead_bytes=(2.5 if self._layout.device == "cuda" else 0.5) * GIB,
            can_release_cache=True,
        )

    def offer(self, need: PoolSpec) -> PoolSpec:
        return replace(need, adapter_rank=_slot_rank(need.adapter_rank))

    def readable_folder(self, adapter: SavedAdapter, base: Shapes, scratch: Path) -> Path:
        return sglang_adapters.readable_folder(adapter, base, scratch)

    def command(self, spec: PoolSpec, address: HostAndPort, key: str, scratch: Path) -> WorkerCommand:
        host, port = address
        fixed = ["--model-path", str(spec.model.folder.path), "--dtype", spec.dtype]
        fixed += ["--host", host, "--port", str(port), "--api-key", key, "--admin-api-key", key]
        # The trainer scores a sample under its grammar, with this library.
        fixed += ["--grammar-backend", "llguidance"]
        if limit := self._cache_limit(spec):
            fixed += ["--max-total-tokens", str(limit)]
        # The last of a repeated flag wins, so the user's can override the defaults and not the fixed ones.
        words = [self._program, *self._arguments, *self._default_flags(spec), *self._config.args, *fixed]
        return WorkerCommand(words, self._environment(scratch))

    def _default_flags(self, spec: PoolSpec) -> list[str]:
        flags = ["--tp-size", str(self._config.tensor_parallel), "--log-level", "warning"]
        flags += ["--incremental-streaming-output"]
        if not any(word.startswith("--schedule-policy") for word in [*self._arguments, *self._config.args]):
            # For fair turns. SGLang refuses these together with most scheduling policies.
            flags += ["--enable-priority-scheduling", "--disable-priority-preemption"]
            flags += ["--default-priority-value", "0"]
        if self._layout.shares_devices:
            flags += ["--sleep-on-idle"]
        if spec.adapter_rank:
            flags += ["--enable-lora", "--max-lora-rank", str(spec.adapter_rank)]
            flags += ["--lora-target-modules", "all", "--max-loras-per-batch", str(_ADAPTER_SLOTS)]
        if spec.cache.released_during_steps and self._layout.device == "cuda":
            flags += ["--enable-memory-saver"]
        return flags

    def _environment(self, scratch: Path) -> dict[str, str]:
        programs = Path(shutil.which(self._program) or self._program).parent
        return {
            # SGLang compiles kernels with the ninja of its environment, which may not be activated.
            "PATH": f"{programs}{os.pathsep}{os.getenv('PATH', os.defpath)}",
            "PYTHONPATH": os.pathsep.join(filter(None, [_own_llguidance(scratch), os.getenv("PYTHONPATH")])),
            "SGLANG_HOST_IP": LOOPBACK,
            # Its ranks meet through a file, since torch's TCP store would listen on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}",
            # Otherwise /health generates a token, which a worker that has released its cache cannot.
            "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
            # Longer than its clients', so that it never closes a connection that one is about to use.
            "SGLANG_TIMEOUT_KEEP_ALIVE": "600",
        }
