"""Mixture-of-experts layers in CUDA graphs, which cannot capture torch's grouped matmul on every GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from arbor.modeling.experts import EVERY_EXPERT
from arbor.modeling.model import LanguageModel


@contextmanager
def experts_that_never_wait(model: LanguageModel) -> Iterator[None]:
    usual = model.config._experts_implementation
    model.config._experts_implementation = "grouped_mm" if _has_grouped_kernel(model) else EVERY_EXPERT
    try:
        yield
    finally:
        model.config._experts_implementation = usual


def _has_grouped_kernel(model: LanguageModel) -> bool:
    """Whether torch has a grouped matmul kernel for this GPU and dtype. Its fallback waits for the GPU."""
    on_a_gpu_in_bf16 = model.device.type == "cuda" and model.dtype == torch.bfloat16
    return on_a_gpu_in_bf16 and torch.cuda.get_device_capability(model.device)[0] in (9, 10)
