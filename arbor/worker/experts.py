"""Mixture-of-experts layers for CUDA graphs, on GPUs where torch's grouped matmul cannot be captured.

Every expert computes every token. A decoding step has few tokens, and reads most experts anyway.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from arbor.modeling.model import LanguageModel

_EVERY_EXPERT = "arbor_every_expert"


def _every_expert(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    def product(name: str, inputs: Tensor) -> Tensor:
        """Apply each expert's matrix of this name to its inputs, [experts, tokens, features]."""
        weight = getattr(experts, name)
        outputs = torch.bmm(inputs, weight if experts.is_transposed else weight.mT)
        return outputs.add_(getattr(experts, f"{name}_bias")[:, None]) if experts.has_bias else outputs

    count, tokens = len(experts.down_proj), len(hidden_states)
    wide = product("gate_up_proj" if experts.has_gate else "up_proj", hidden_states.expand(count, -1, -1))
    gated = (experts._apply_gate if experts.has_gate else experts.act_fn)(wide.flatten(0, 1))
    outputs = product("down_proj", gated.unflatten(0, (count, tokens)))
    chosen = outputs[top_k_index, torch.arange(tokens, device=outputs.device)[:, None]]
    if getattr(experts, "has_post_expert_norm", False):  # Older transformers lacks this attribute.
        chosen = experts._apply_post_expert_norm(chosen.flatten(0, 1), top_k_index.flatten()).view_as(chosen)
    return (chosen * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


ALL_EXPERTS_FUNCTIONS.register(_EVERY_EXPERT, _every_expert)


@contextmanager
def experts_that_never_wait(model: LanguageModel) -> Iterator[None]:
    usual = model.config._experts_implementation
    model.config._experts_implementation = "grouped_mm" if _has_grouped_kernel(model) else _EVERY_EXPERT
    try:
        yield
    finally:
        model.config._experts_implementation = usual


def _has_grouped_kernel(model: LanguageModel) -> bool:
    """Whether torch has a grouped matmul kernel for this GPU and dtype. Its fallback waits for the GPU."""
    on_a_gpu_in_bf16 = model.device.type == "cuda" and model.dtype == torch.bfloat16
    return on_a_gpu_in_bf16 and torch.cuda.get_device_capability(model.device)[0] in (9, 10)
