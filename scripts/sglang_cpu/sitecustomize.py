"""Lets SGLang run beside a CPU-only torch. Python imports this before SGLang."""

import multiprocessing
from collections.abc import Callable
from typing import Any

import torch

# Spawned, the scheduler and the detokenizer would each import everything again, which is most of a start.
multiprocessing.set_start_method("fork")
multiprocessing.set_start_method = lambda *_, **__: None

# torchvision's CUDA build cannot load its operators here, yet registers shapes for these two.
for operator in ("nms", "qnms"):
    if not torch.version.cuda:
        torch.library.define(f"torchvision::{operator}", "(Tensor a, Tensor b, float c) -> Tensor")


# SGLang's LoRA code always pins memory, which needs an accelerator.
def _never_pinned(create: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create_pageable(*args: Any, **kwargs: Any) -> torch.Tensor:
        kwargs.pop("pin_memory", None)
        return create(*args, **kwargs)

    return create_pageable


torch.tensor, torch.zeros = _never_pinned(torch.tensor), _never_pinned(torch.zeros)
torch.Tensor.pin_memory = lambda tensor, *_: tensor
