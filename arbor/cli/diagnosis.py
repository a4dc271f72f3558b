"""`arbor doctor`."""

import os
import platform
import shlex
import shutil
from collections.abc import Iterator
from importlib import metadata

from arbor.config.server import ServerConfig
from arbor.processes.devices import (
    Hardware,
    Layout,
    detect_hardware,
    plan_layout,
    require_ray,
)
from arbor.processes.memory import GIB
from arbor.sampling.workers.engines import choose_engine
from arbor.sampling.workers.engines.sglang import SGLang

_PACKAGES = ("arbor-rl", "torch", "transformers", "trl", "accelerate", "sglang", "sglang-router", "ray")


def diagnose(config: ServerConfig) -> Iterator[str]:
    """Lines come one by one, so that those before a mistake in the config are still shown."""
    hardware = detect_hardware()
    yield "This machine"
    yield f"  {platform.system()} on {platform.machine()}, Python {platform.python_version()}"
    yield f"  {os.cpu_count()} cores, {hardware.memory / GIB:.0f} GiB of memory"
    yield from (
        f"  GPU {index}: {gpu.name}, {gpu.memory / GIB:.0f} GiB" for index, gpu in enumerate(hardware.gpus)
    )
    if not hardware.gpus:
        yield "  Apple GPU (MPS)" if hardware.device == "mps" else "  No GPU that torch can use"
    yield "\nPackages"
    yield from (f"  {name} {_version(name) or 'is not installed'}" for name in _PACKAGES)

    if config.ray:
        yield from _cluster(config)
        return
    layout = plan_layout(config, hardware)
    engine = choose_engine(config.inference, layout)
    yield "\nThe server would use"
    yield f"  Engine: {engine.name}" + (
        f" ({shlex.join(command)})" if (command := config.inference.command) else ""
    )
    yield f"  Precision: {layout.dtype}"
    yield from (f"  Worker {index}: {_place(gpus, layout)}" for index, gpus in enumerate(layout.workers))
    yield f"  Trainer: {layout.ranks} rank(s), {_place(layout.training_gpus, layout)}" + (
        ", FSDP2" if layout.sharded else ""
    )
    yield f"  Storage: {config.storage_path}"
    yield "\nTo install"
    yield from (f"  {line}" for line in list(_missing(config, hardware)) or ["Nothing"])


def _cluster(config: ServerConfig) -> Iterator[str]:
    require_ray()
    from arbor.processes import cluster

    workers, trainer = cluster.connect(config)
    yield f"\nThe Ray cluster has free\n  {cluster.free_resources()}"
    yield "\nThe server would ask it for"
    yield f"  {len(workers)} worker(s), each with {workers[0]}"
    yield f"  {len(trainer)} trainer machine(s), each with {trainer[0]}"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _place(gpus: list[int], layout: Layout) -> str:
    return "GPU " + ", ".join(map(str, gpus)) if gpus else layout.device.upper()


def _missing(config: ServerConfig, hardware: Hardware) -> Iterator[str]:
    if shutil.which("nvidia-smi") and not hardware.gpus:
        yield "nvidia-smi is here but torch sees no GPU: install a CUDA build of torch, and check the driver"
    elif not hardware.gpus and (config.inference.gpu_ids or config.training.gpu_ids):
        yield "The config names GPUs, but there is no NVIDIA driver here"
    if hardware.gpus and not SGLang.is_installed(config.inference):
        yield "SGLang, for fast sampling: pip install '.[sglang]' in a checkout, or set inference.command"
