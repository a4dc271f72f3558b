"""Running SGLang as the inference worker on NVIDIA GPUs: its flags, its environment and its limits."""

import importlib.util
import itertools
import math
import os
import re
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import llguidance
import yaml

from arbor.config.server import InferenceConfig
from arbor.errors import InvalidInput
from arbor.processes.devices import Layout
from arbor.processes.sites import LOOPBACK, HostAndPort, python
from arbor.protocol.adapter_files import EXPERTS
from arbor.sampling.models.size import HEAD, ModelSize
from arbor.sampling.workers.engines import sglang_adapters, sglang_memory
from arbor.sampling.workers.engines.engine import Engine, Setup, WorkerCommand, WorkerPlan, Workload
from arbor.sampling.workers.engines.sglang_memory import LIMITS, BatchLimits
from arbor.store.adapters import SavedAdapter
from arbor.store.weights import Shapes

_FLAGS_OF_LIMITS = {
    "prefill_tokens": "--chunked-prefill-size",
    "requests": "--max-running-requests",
    "adapter_slots": "--max-loras-per-batch",
    "least_rank": "--max-lora-rank",
}
_UNCHUNKED_PREFILL_TOKENS = 16384
# Only SGLang's Triton kernels for experts take an adapter. A shared expert that SGLang fused with the routed
# ones would have no matrices in the adapter's slot.
_FLAGS_FOR_EXPERTS = ["--moe-runner-backend", "triton", "--disable-shared-experts-fusion"]


def _own_llguidance(scratch: Path) -> str:
    """A PYTHONPATH folder that gives SGLang our llguidance, so that it masks tokens as the trainer does."""
    folder = scratch.with_name("sglang-imports")
    folder.mkdir(exist_ok=True)
    package = Path(llguidance.__file__).parent
    for part in [package, *package.parent.glob("llguidance-*.dist-info")]:
        with suppress(FileExistsError):
            (folder / part.name).symlink_to(part)
    return str(folder)


def _without_config_file(words: list[str]) -> list[str]:
    return [word for before, word in itertools.pairwise(["", *words]) if "--config" not in (before, word)]


class SGLang(Engine):
    name = "sglang"
    can_release_cache = True

    def __init__(self, config: InferenceConfig, layout: Layout) -> None:
        super().__init__(config, layout)
        if not self.is_installed(config):
            raise InvalidInput(
                "inference.engine is sglang, but SGLang is not installed: install Arbor's extra `sglang`, "
                "or point inference.command at another environment"
            )
        program, *self._arguments = config.command or python("sglang.launch_server")
        self._own_words = [*self._arguments, *config.args]
        self._program = os.path.expanduser(program)  # noqa: PTH111 (pathlib raises for an unknown user)
        if not shutil.which(self._program):
            raise InvalidInput(f"inference.command: {program} is not a program")
        if self._is_set("--api-key") or self._is_set("--admin-api-key"):
            raise InvalidInput("inference.args: Arbor chooses the workers' key, so leave that flag out")

    @staticmethod
    def is_installed(config: InferenceConfig) -> bool:
        return bool(config.command or importlib.util.find_spec("sglang"))

    @classmethod
    def suits(cls, config: InferenceConfig, layout: Layout) -> bool:
        return layout.device == "cuda" and layout.hardware.device_has_bf16 and cls.is_installed(config)

    @property
    def why_seeds_are_ignored(self) -> str | None:
        # Only deterministic inference honours a seed. Otherwise SGLang ignores it or crashes.
        if self._is_set("--enable-deterministic-inference"):
            return None
        return "SGLang follows one only if inference.args has --enable-deterministic-inference"

    def objection(self, workload: Workload) -> str | None:
        size, on_gpus = workload.size, self._layout.device == "cuda"
        instead = " (inference.engine: builtin can)" if self._config.engine == self.name else ""
        if on_gpus and not self._layout.hardware.device_has_bf16:
            return f"SGLang cannot run on GPUs older than Ampere{instead}"
        if on_gpus and workload.dtype == "float32" and not self._is_set("--attention-backend"):
            return f"SGLang cannot compute attention in float32{instead}"
        if size.quantization:
            return f"SGLang is not known to compute with the same 4-bit weights as the trainer{instead}"
        devices = self._config.tensor_parallel
        if size.heads % devices or (size.key_heads % devices and devices % size.key_heads):
            return f"its attention heads do not divide among {devices} GPUs; lower inference.tensor_parallel"
        if unserved := workload.adapter_layers - self.adaptable_layers(size):
            layers, model = ", ".join(sorted(unserved)), size.architecture or "this model"
            return f"SGLang is not known to serve an adapter on {layers} of {model}{instead}"
        return None

    def adaptable_layers(self, size: ModelSize) -> frozenset[str]:
        if self._is_set("--lora-target-modules"):
            # The user has chosen the layers, and is not second-guessed. But the flag has no name for experts.
            return size.layer_names - {EXPERTS}
        return sglang_adapters.served_layers(size)

    def setups(self, workload: Workload) -> list[Setup]:
        choices = LIMITS if self._layout.device == "cuda" else LIMITS[:1]
        if EXPERTS in workload.adapter_layers:
            # Adapters on experts are too large to keep room for the higher rank of a later run.
            choices = [replace(limits, least_rank=1) for limits in choices]
        return [self._setup(workload, self._with_users_flags(limits)) for limits in choices]

    def _setup(self, workload: Workload, limits: BatchLimits) -> Setup:
        devices, memory, flags = self._config.tensor_parallel, self._layout.worker_memory, list[str]()
        if workload.adapter_rank:
            rank, layers = max(workload.adapter_rank, limits.least_rank), self.adaptable_layers(workload.size)
            if workload.fp32_head:
                # Allow no LoRA on the output head, since SGLang would then ignore `--enable-fp32-lm-head`.
                layers -= {HEAD}
            if EXPERTS in workload.adapter_layers:
                flags += _FLAGS_FOR_EXPERTS
            else:
                layers -= {EXPERTS}
            workload = replace(workload, adapter_rank=rank, adapter_layers=layers)
            flags += ["--enable-lora", "--max-lora-rank", str(rank)]
            flags += ["--max-loras-per-batch", str(limits.adapter_slots)]
            if not self._is_set("--lora-target-modules"):
                # List the layers by name, since `all` would reserve LoRA memory for each expert of an MoE.
                flags += ["--lora-target-modules", *sglang_adapters.target_modules(layers)]
        flags += ["--enable-fp32-lm-head"] if workload.fp32_head else []
        reserve = 0.0
        if self._layout.device == "cuda":
            reserve = sglang_memory.reserve_bytes(limits, workload.size, devices, memory)
            if fraction := self._number("--mem-fraction-static"):
                reserve = (1 - fraction) * memory
            # Cap SGLang's weights and KV cache so that `reserve` bytes of the GPU stay free for activations.
            flags += ["--mem-fraction-static", f"{math.ceil(1000 * (1 - reserve / memory)) / 1000:g}"]
            flags += ["--chunked-prefill-size", str(limits.prefill_tokens)]
            flags += ["--max-running-requests", str(limits.requests)]
        most = self._config.max_total_tokens or math.inf
        return Setup(
            self,
            workload,
            fixed_bytes=reserve + sglang_memory.held_bytes(workload, limits.adapter_slots, devices),
            token_bytes=sglang_memory.token_bytes(workload, devices),
            good_cache_tokens=int(min(limits.good_cache_tokens, most)),
            most_cache_tokens=most,
            flags=tuple(flags),
        )

    def _with_users_flags(self, limits: BatchLimits) -> BatchLimits:
        asked = {field: self._number(flag) for field, flag in _FLAGS_OF_LIMITS.items()}
        numbers: dict[str, Any] = {field: int(number) for field, number in asked.items() if number}
        if numbers.get("prefill_tokens", 0) < 0:
            numbers["prefill_tokens"] = _UNCHUNKED_PREFILL_TOKENS
        return replace(limits, **numbers)

    def readable_folder(self, adapter: SavedAdapter, base: Shapes, scratch: Path) -> Path:
        return sglang_adapters.readable_folder(adapter, base, scratch)

    def command(
        self, model: Path, plan: WorkerPlan, address: HostAndPort, key: str, scratch: Path
    ) -> WorkerCommand:
        host, port = address
        fixed = ["--model-path", str(model), "--dtype", plan.setup.serves.dtype]
        fixed += ["--host", host, "--port", str(port), "--config", str(self._file_with(key, scratch))]
        # SGLang must use llguidance, since the trainer scores samples under grammars with that library.
        fixed += ["--grammar-backend", "llguidance"]
        if limit := plan.cache_tokens if plan.shares_the_device else self._config.max_total_tokens:
            fixed += ["--max-total-tokens", str(limit)]
        # A repeated flag's last value wins, so the user's flags come after the defaults to override them.
        words = [*self._arguments, *self._default_flags(plan), *self._config.args]
        return WorkerCommand(
            [self._program, *_without_config_file(words), *fixed], self._environment(scratch)
        )

    def _file_with(self, key: str, scratch: Path) -> Path:
        """Write the key into a config file for SGLang, since any account can read a command line.

        SGLang takes only one such file, so the settings of the user's own file go into it too.
        """
        named = [value for flag, value in itertools.pairwise(self._own_words) if flag == "--config"]
        settings = (yaml.safe_load(Path(named[-1]).read_bytes()) or {}) if named else {}
        file = scratch.with_suffix(".yaml")
        file.write_text(yaml.safe_dump(settings | {"api-key": key, "admin-api-key": key}))
        return file

    def _default_flags(self, plan: WorkerPlan) -> list[str]:
        devices, workload = self._config.tensor_parallel, plan.setup.serves
        flags = [*plan.setup.flags, "--tp-size", str(devices), "--log-level", "warning"]
        flags += ["--incremental-streaming-output"]
        if not self._is_set("--schedule-policy"):
            # Arbor shares workers fairly by request priorities, which most other scheduling policies refuse.
            flags += ["--enable-priority-scheduling", "--disable-priority-preemption"]
            flags += ["--default-priority-value", "0"]
        if workload.size.has_yarn:
            flags += ["--context-length", str(workload.size.context_length)]
        if self._layout.shares_devices:
            flags += ["--sleep-on-idle"]
        if plan.shares_the_device and workload.size.recurrent_state:
            # Cap SGLang's recurrent states, or they would take half the free memory, which the trainer needs.
            states = sglang_memory.recurrent_states(workload, plan.cache_tokens, devices)
            flags += ["--max-mamba-cache-size", str(states)]
        if plan.releases_cache and self._layout.device == "cuda":
            flags += ["--enable-memory-saver"]
        return flags

    def _is_set(self, flag: str) -> bool:
        return any(word.partition("=")[0] == flag for word in self._own_words)

    def _number(self, flag: str) -> float | None:
        found = re.findall(rf"{flag}[= ](-?\d*\.?\d+)", " ".join(self._own_words))
        return float(found[-1]) if found else None

    def _environment(self, scratch: Path) -> dict[str, str]:
        programs = Path(shutil.which(self._program) or self._program).parent
        return {
            # SGLang compiles kernels with the ninja of its environment, which may not be activated.
            "PATH": f"{programs}{os.pathsep}{os.getenv('PATH', os.defpath)}",
            "PYTHONPATH": os.pathsep.join(filter(None, [_own_llguidance(scratch), os.getenv("PYTHONPATH")])),
            "SGLANG_HOST_IP": LOOPBACK,
            # SGLang does not count YaRN's factor towards a model's context, and would refuse the longer one.
            "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
            # SGLang's ranks meet through a file, since torch's TCP store would listen on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch}",
            # Otherwise /health generates a token, which fails while the KV cache is freed for the trainer.
            "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
            # SGLang reserves cache for this much of a request's `max_tokens`. Its default of 4096 admits too
            # few requests, since most replies are far shorter.
            "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION": os.getenv(
                "SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION", "256"
            ),
            # Keep idle connections longer than clients do, or SGLang could close one just as it is reused.
            "SGLANG_TIMEOUT_KEEP_ALIVE": "600",
        }
