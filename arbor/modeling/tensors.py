"""Small helpers for tensors, and what differs between kinds of device."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

# Devices that compile each operation anew for each shape, and on which sizes are therefore padded.
FEW_SHAPES = {"mps"}
# Devices that try optimised kernels. A CPU gains nothing from compiling, and the other kernels need Triton.
HAS_FAST_PATHS = {"cuda"}


def send(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Put values on a device. Unlike `torch.tensor(..., device=...)`, this does not wait for CUDA."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def empty_cache(device: torch.device) -> None:
    """Free the device memory that torch has cached. On MPS that includes a graph for each shape seen."""
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.synchronize()
        module.empty_cache()


def padded_size(size: int, device: torch.device) -> int:
    """On MPS, which compiles anew for each shape, round a size up to 1, 2, 3, 4, 6, 8, 12 and so on."""
    step = 2 ** max(0, size.bit_length() - 2) if device.type in FEW_SHAPES else 1
    return math.ceil(size / step) * step


def same_shapes(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(first[name].shape == second[name].shape for name in first)
