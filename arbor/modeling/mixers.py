"""Where a transformers model hands its token mixing to the tree pass that is under way.

Attention has an interface for that. A hybrid's other kernels are functions in its module, which choose a
fused kernel if one is installed. They are wrapped, and behave as before outside a tree pass.
"""

import math
import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from arbor.modeling.attention import Scoring
from arbor.modeling.tree_pass import TreePass, under_way

TREE_ATTENTION = "arbor_tree"

Kernel = Callable[..., Any]


def _attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    windows: list[int | None],
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """Tensors are [1, heads, tokens, dim]."""
    if attention_mask is not None or extras.get("position_bias") is not None:
        raise NotImplementedError("its attention changes the scores in a way of its own")
    tree = under_way.get()
    assert tree
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    scoring = Scoring(scaling or query.shape[-1] ** -0.5, windows[module.layer_idx], softcap, s_aux)
    return tree.attend(query, key, value, scoring).unsqueeze(0), None


transformers.AttentionInterface.register(TREE_ATTENTION, _attention)


def _convolution(
    tree: TreePass,
    kernel: Kernel,
    channels: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`channels` is [1, channels, tokens]. The state is the last few inputs."""
    reach = (weight.shape[-1] - 1) * options.get("dilation", 1)

    def scan(inputs: list[Tensor], lengths: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        (new,) = inputs
        old = new.new_zeros(len(new), reach, new.shape[2]) if state is None else state.to(new.dtype)
        both = torch.cat([old, new], dim=1)
        last = lengths[:, None] + torch.arange(reach, device=new.device)
        stretches = torch.arange(len(new), device=new.device)[:, None]
        return kernel(both.mT, weight, bias, **options).mT[:, reach:], both[stretches, last]

    return tree.scan(scan, channels.mT).mT


def _delta_rule(
    tree: TreePass, kernel: Kernel, *vectors: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    """Padding leaves the state as it is, since its `g` means no decay and its `beta` no update."""

    def scan(inputs: list[Tensor], lengths: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        *vectors, g, beta = inputs
        carrying = {"initial_state": state, "output_final_state": True} | _chunk_size(g, 64, "fla")
        output, final = kernel(*vectors, g=g, beta=beta, **(options | carrying))
        return output, final

    return tree.scan(scan, *vectors, g, beta), None


def _state_space(
    tree: TreePass,
    kernel: Kernel,
    values: Tensor,
    steps: Tensor,
    decay: Tensor,
    keys: Tensor,
    queries: Tensor,
    *,
    dt_bias: Tensor,
    dt_softplus: bool,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **options: Any,
) -> Tensor:
    """Mamba 2. The time steps are finished here, so that those of padding stay zero."""
    steps = steps.float() + dt_bias
    steps = (nn.functional.softplus(steps) if dt_softplus else steps).clamp(*dt_limit)

    def scan(inputs: list[Tensor], lengths: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        values, steps, keys, queries = inputs
        carrying = {"initial_states": state, "return_final_states": True}
        carrying |= _chunk_size(steps, options["chunk_size"], "mamba_ssm")
        output, final = kernel(values, steps, decay, keys, queries, **(options | carrying))
        return output, final

    return tree.scan(scan, values, steps, keys, queries)


def _chunk_size(stretches: Tensor, usual: int, fused_package: str) -> dict[str, Any]:
    """The plain kernels pad a stretch to whole chunks. The fused ones take only a few sizes."""
    length = stretches.shape[1]
    if stretches.is_cuda and fused_package in sys.modules:  # transformers has imported it if it can.
        return {}
    return {"chunk_size": math.ceil(length / math.ceil(length / usual))}


_OVER_A_TREE: dict[str, Kernel] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _state_space,
}


@cache
def wrap_kernels(module_name: str) -> bool:
    """Returns whether that module of transformers has any that a tree pass can take over."""
    functions = vars(sys.modules[module_name])
    names = _OVER_A_TREE.keys() & functions.keys()
    functions.update({name: partial(_call, _OVER_A_TREE[name], functions[name]) for name in names})
    return bool(names)


def _call(over_a_tree: Kernel, kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    tree = under_way.get()
    return over_a_tree(tree, kernel, *args, **kwargs) if tree else kernel(*args, **kwargs)
