"""Prints what torch can use on this machine, as JSON, so that the server need not touch a device."""

import json

import psutil
import torch


def describe() -> dict[str, object]:
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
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
    }


if __name__ == "__main__":
    print(json.dumps(describe()))
