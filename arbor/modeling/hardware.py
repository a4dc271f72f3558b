"""Prints what torch can use on this machine, as JSON, so that the server need not touch a device."""

import json
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

_DEVICE_FILES = Path("/dev")
# Docker gives a container 64 MiB of shared memory, and NCCL takes tens of MiB for each rank.
_LEAST_SHARED_MEMORY = 512 * 2**20


def _usable_gpus() -> tuple[list[Any], str]:
    """The properties of each GPU, or else why torch has none."""
    try:
        # torch counts GPUs without starting CUDA, so a driver that is too old fails only when it starts.
        if count := torch.cuda.device_count():
            return [torch.cuda.get_device_properties(index) for index in range(count)], ""
        if variable := _hiding_variable():
            return [], f"{variable}={os.environ[variable]} hides every GPU"
        torch.cuda.init()
    except Exception as error:
        return [], str(error).strip().partition("\n")[0] or repr(error)
    return [], "torch finds none"


def _hiding_variable() -> str | None:
    vendors = ("HIP", "ROCR", "CUDA") if torch.version.hip else ("CUDA",)
    variables = [f"{vendor}_VISIBLE_DEVICES" for vendor in vendors]
    # Slurm sets NoDevFiles for a job without GPUs.
    return next((name for name in variables if os.getenv(name) in ("", "-1", "NoDevFiles")), None)


def _has_gpus() -> bool:
    """Whether the system shows GPUs, which a CPU build of torch or a broken driver would keep from torch."""
    with suppress(OSError, RuntimeError, subprocess.TimeoutExpired):
        if any(_DEVICE_FILES.glob("nvidia[0-9]*")) or torch.cuda.device_count():
            return True
        return subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=30).stdout.startswith(b"GPU")
    return False


def _lacks_shared_memory() -> bool:
    if os.getenv("NCCL_SHM_DISABLE") == "1":
        return False
    folder = _DEVICE_FILES / "shm"
    # A tmpfs without a limit reports a size of 0.
    return folder.is_dir() and 0 < shutil.disk_usage(folder).total < _LEAST_SHARED_MEMORY


def describe() -> dict[str, object]:
    gpus, why_no_gpus = _usable_gpus()
    if gpus:
        device, fast_bf16 = "cuda", all(gpu.major >= 8 for gpu in gpus)
    elif torch.backends.mps.is_available():
        device, fast_bf16 = "mps", torch.backends.mps.is_macos_or_newer(14, 0)
    else:
        device, fast_bf16 = "cpu", False
    return {
        "device": device,
        "gpus": [{"name": gpu.name, "memory": gpu.total_memory} for gpu in gpus],
        "device_has_bf16": fast_bf16,
        # Without AVX-512's bf16 instructions a CPU emulates bf16, several times slower than fp32.
        "cpu_has_bf16": bool(torch.cpu.get_capabilities().get("avx512_bf16")),
        "threads": torch.get_num_threads(),
        "memory": psutil.virtual_memory().total,
        "mps_memory": torch.mps.recommended_max_memory() if device == "mps" else 0,
        "why_no_gpus": why_no_gpus,
        "has_unusable_gpus": not gpus and not _hiding_variable() and _has_gpus(),
        "lacks_shared_memory": len(gpus) > 1 and _lacks_shared_memory(),
    }


if __name__ == "__main__":
    print(json.dumps(describe()))
