"""Small helpers for tensors, and what differs between kinds of device."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

FEW_SHAPES = {"mps"}
# A CPU gains nothing from compiled operations, and the other fast paths need Triton.
HAS_FAST_PATHS = {"cuda"}


def send(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Unlike `torch.tensor(..., device=...)`, this does not wait for CUDA to finish its queue."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def empty_cache(device: torch.device) -> None:
    """Hand back the memory that torch keeps for later. On MPS that includes a graph for each shape seen."""
    if device.type != "cpu":
        module = torch.get_device_module(device)
        module.synchronize()
        module.empty_cache()


def padded_size(size: int, device: torch.device) -> int:
    """MPS compiles an operation anew for each shape, so there sizes are 1, 2, 3, 4, 6, 8, 12 and so on."""
    step = 2 ** max(0, size.bit_length() - 2) if device.type in FEW_SHAPES else 1
    return math.ceil(size / step) * step


def same_shapes(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> bool:
    return first.keys() == second.keys() and all(first[name].shape == second[name].shape for name in first)
