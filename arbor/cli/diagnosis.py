"""`arbor doctor`: what this machine has, what a server would use, and what is left to install."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata

from arbor.config.basics import GIB
from arbor.config.server import ServerConfig
from arbor.processes.devices import Hardware, Layout, detect_hardware, plan_layout, require_ray
from arbor.sampling.workers.engines import engines_for
from arbor.sampling.workers.engines.sglang import SGLang

_PACKAGES = ("arbor-rl", "torch", "transformers", "trl", "accelerate", "sglang", "ray")
# The oldest system software that SGLang's CUDA 13 wheels work with. From 1.0 on, SGLang brings its own nvcc.
_FOR_SGLANG = {"NVIDIA driver": "580", "glibc": "2.34", "nvcc": "13"}


def diagnose(config: ServerConfig) -> Iterator[str]:
    """Yield the report line by line, so that its start is shown even if a mistake in the config raises."""
    hardware = detect_hardware()
    yield "This machine"
    yield f"  {platform.system()} on {platform.machine()}, Python {platform.python_version()}"
    yield f"  {os.cpu_count()} cores, {hardware.memory / GIB:.0f} GiB of memory"
    for index, gpu in enumerate(hardware.gpus):
        yield f"  GPU {index}: {gpu.name}, {gpu.memory / GIB:.0f} GiB"
    if hardware.device == "mps":
        yield "  Apple GPU (MPS)"
    elif not hardware.gpus:
        yield f"  No GPU that torch can use: {hardware.why_no_gpus}"
    system = {"NVIDIA driver": _driver(), "glibc": platform.libc_ver()[1], "nvcc": _nvcc()}
    if sys.platform == "linux":
        yield from (f"  {name} {version or 'is not installed'}" for name, version in system.items())
    yield "\nPackages"
    yield from (f"  {name} {_version(name) or 'is not installed'}" for name in _PACKAGES)

    if config.ray:
        yield from _cluster(config)
        return
    yield "\nTo install"
    yield from (f"  {line}" for line in list(_things_to_install(config, hardware, system)) or ["Nothing"])
    layout = plan_layout(config, hardware)
    engine = engines_for(config.inference, layout)[0]
    yield "\nThe server would use"
    command = f" ({shlex.join(config.inference.command)})" if config.inference.command else ""
    yield f"  Engine: {engine.name}{command}"
    yield f"  Precision: {layout.dtype}"
    for index, gpus in enumerate(layout.workers):
        yield f"  Worker {index}: {_device_names(gpus, layout)}"
    sharding = ", FSDP2" if layout.sharded else ""
    yield f"  Trainer: {layout.ranks} rank(s), {_device_names(layout.training_gpus, layout)}{sharding}"
    yield f"  Storage: {config.storage_path}"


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


def _driver() -> str:
    return _version_from(["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"], r"^([\d.]+)")


def _nvcc() -> str:
    toolkit = os.getenv("CUDA_HOME", "/usr/local/cuda")
    return _version_from([shutil.which("nvcc") or f"{toolkit}/bin/nvcc", "--version"], r"release ([\d.]+)")


def _version_from(command: list[str], pattern: str) -> str:
    """The version that `pattern` finds in a command's output, or "" if the program is missing or broken."""
    try:
        found = re.search(pattern, subprocess.run(command, capture_output=True, text=True, timeout=30).stdout)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return found[1] if found else ""


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]


def _device_names(gpus: list[int], layout: Layout) -> str:
    return "GPU " + ", ".join(map(str, gpus)) if gpus else layout.device.upper()


def _things_to_install(config: ServerConfig, hardware: Hardware, system: dict[str, str]) -> Iterator[str]:
    if hardware.has_unusable_gpus or (shutil.which("nvidia-smi") and not hardware.gpus):
        yield "torch sees no GPU: install a CUDA build of torch, and a driver that is new enough for it"
    elif not hardware.gpus and (config.inference.gpu_ids or config.training.gpu_ids):
        yield "The config names GPUs, but there is no NVIDIA driver here"
    # Advise on SGLang for GPUs with bf16, and also if there is a driver but no GPU: it may be too old.
    if not (hardware.device_has_bf16 if hardware.gpus else system["NVIDIA driver"]):
        return
    if not SGLang.is_installed(config.inference):
        yield "SGLang, for fast sampling: pip install '.[sglang]' in a checkout, or set inference.command"
    has_own_nvcc = _version_numbers(_version("sglang") or "") >= [1] and not config.inference.command
    for name, least in _FOR_SGLANG.items():
        if _version_numbers(system[name]) < _version_numbers(least) and not (name == "nvcc" and has_own_nvcc):
            release = " 0.5" if name == "nvcc" else ""
            yield f"{name} {least} or later, for SGLang{release}; this machine has {system[name] or 'none'}"
