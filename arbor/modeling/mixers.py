"""Patches attention, convolutions and recurrences in transformers to run on a prefix tree of sequences.

Attention has an interface for that. A hybrid model's other layers call functions in its module, which are
replaced. The replacements use a fused kernel only after it has matched the plain code in a trial.
"""

import inspect
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.activations import ACT2FN

from arbor.modeling.attention import ScoreSettings
from arbor.modeling.compiling import for_any_length
from arbor.modeling.stretches import Stretches
from arbor.modeling.tree_pass import TreePass, current_pass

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
    """The attention function that transformers calls. Its tensors are [1, heads, tokens, dim]."""
    if attention_mask is not None or extras.get("position_bias") is not None:
        raise NotImplementedError("its attention changes the scores in a way of its own")
    tree = current_pass.get()
    assert tree
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    scoring = ScoreSettings(scaling or query.shape[-1] ** -0.5, windows[module.layer_idx], softcap, s_aux)
    return tree.attend(query, key, value, scoring).unsqueeze(0), None


transformers.AttentionInterface.register(TREE_ATTENTION, _attention)


@dataclass(frozen=True)
class _Kernels:
    """A recurrence or a convolution: transformers' own code for it, and its fused kernel if installed."""

    plain: Kernel
    fused: Kernel | None


def _convolution(
    tree: TreePass,
    kernels: _Kernels,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """A causal convolution over a prefix tree of sequences. `input` is [1, channels, tokens]."""
    dilation = options.get("dilation", 1)
    reach = (weight.shape[-1] - 1) * dilation

    def plain(rows: Tensor) -> Tensor:
        output: Tensor = kernels.plain(rows.mT, weight, bias, **options).mT[:, reach:]
        return output

    def compiled(rows: Tensor) -> Tensor:
        activation = _activation(options.get("activation") or "linear")
        return for_any_length(_sum_of_taps, tree.fast_paths)(rows, weight, bias, dilation, activation)

    convolution = partial(tree.fast_paths.run, "the compiled convolution", plain, compiled)
    return tree.convolve(convolution, reach, input.mT).mT


_activation = cache(ACT2FN.__getitem__)


def _sum_of_taps(
    rows: Tensor, weight: Tensor, bias: Tensor | None, dilation: int, activation: Kernel
) -> Tensor:
    """A convolution as a sum of shifted inputs, which compiles to one kernel and needs no transposes."""
    tokens = rows.shape[1] - (weight.shape[-1] - 1) * dilation
    taps = enumerate(weight.float().unbind(-1))
    total = sum(rows.narrow(1, number * dilation, tokens) * tap for number, tap in taps)
    output: Tensor = activation(total if bias is None else total + bias)
    return output.to(rows.dtype)


def _delta_rule(
    tree: TreePass,
    chunked: _Kernels,
    stepwise: _Kernels,
    *vectors: Tensor,
    g: Tensor,
    beta: Tensor,
    **options: Any,
) -> tuple[Tensor, None]:
    """Gated DeltaNet's recurrence over a prefix tree. Padding has g = beta = 0, so it changes no state."""

    def call(kernel: Kernel, states: Tensor | None, *inputs: Tensor, **layout: Any) -> Any:
        *vectors, g, beta = inputs
        carrying = {"initial_state": states, "output_final_state": True}
        return kernel(*vectors, g=g, beta=beta, **(options | carrying | layout))

    def plain_chunks(states: Tensor | None, *inputs: Tensor) -> Any:
        if inputs[0].shape[1] == 1 and states is not None:
            return _delta_step(states, *inputs, normalises=options.get("use_qk_l2norm_in_kernel", False))
        return call(chunked.plain, states, *inputs, chunk_size=_chunk_size(inputs[0], 64))

    def fused_chunks(kernel: Kernel, generation: Stretches, states: Tensor | None, *inputs: Tensor) -> Any:
        output, final = call(kernel, states, *(each[None] for each in inputs), **generation.for_fla)
        return output.squeeze(0), final

    def scan(generation: Stretches, *inputs: Any) -> Any:
        # The one-token kernel has no backward pass, so it is used only in inference mode.
        if generation.lengths.max() == 1 and torch.is_inference_mode_enabled():
            fused = stepwise.fused and partial(generation.side_by_side, partial(call, stepwise.fused))
        else:
            fused = chunked.fused and partial(fused_chunks, chunked.fused, generation)
        plain = partial(generation.side_by_side, plain_chunks)
        return tree.fast_paths.run("fla's fused delta rule", plain, fused, *inputs)

    return tree.scan(scan, *vectors, g, beta), None


def _delta_step(states: Tensor, *inputs: Tensor, normalises: bool) -> tuple[Tensor, Tensor]:
    """Gated DeltaNet's update for one token. It reads the states half as often as transformers' code."""
    query, key, value, g, beta = (each[:, 0].float() for each in inputs)
    vectors = torch.stack([key, query], dim=2).repeat_interleave(value.shape[1] // key.shape[1], dim=1)
    if normalises:
        vectors = vectors * (vectors.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    key, query = vectors.unbind(2)
    decayed = states * g.exp().reshape(*value.shape[:2], -1, 1)
    for_key, for_query = (vectors @ decayed).unbind(2)
    change = (value - for_key) * beta[..., None]
    output = (for_query + (query * key).sum(-1, keepdim=True) * change) * key.shape[-1] ** -0.5
    update = decayed.addcmul if torch.is_grad_enabled() else decayed.addcmul_
    return output[:, None].to(inputs[0].dtype), update(key[..., None], change[:, :, None])


def _state_space(
    tree: TreePass,
    kernels: _Kernels,
    values: Tensor,
    steps: Tensor,
    decay: Tensor,
    keys: Tensor,
    queries: Tensor,
    *,
    chunk_size: int,
    dt_bias: Tensor,
    dt_softplus: bool,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **options: Any,
) -> Tensor:
    """Mamba 2's scan over a prefix tree. `dt_bias` and softplus are applied first, so padding has dt = 0."""
    steps = steps.float() + dt_bias
    steps = (nn.functional.softplus(steps) if dt_softplus else steps).clamp(*dt_limit)

    def call(kernel: Kernel, states: Tensor | None, values: Tensor, steps: Tensor, *rest: Tensor) -> Any:
        chunk = _chunk_size(steps, chunk_size) if kernel is kernels.plain else chunk_size
        carrying = {"initial_states": states, "return_final_states": True, "chunk_size": chunk}
        return kernel(values, steps, decay, *rest, **(options | carrying))

    plain = partial(call, kernels.plain)
    fused = partial(call, kernels.fused) if kernels.fused else None
    kernel = partial(tree.fast_paths.run, "mamba-ssm's fused scan", plain, fused)
    return tree.scan(lambda generation, *x: generation.side_by_side(kernel, *x), values, steps, keys, queries)


def _chunk_size(stretches: Tensor, usual: int) -> int:
    """The chunk size up to `usual` that pads least, since transformers pads sequences to whole chunks."""
    length = stretches.shape[1]
    return math.ceil(length / math.ceil(length / usual))


# Each row has Arbor's version of a layer for prefix trees, the functions of transformers that it replaces (a
# layer calls the first), and the package that has their fused kernels.
_OVER_A_TREE: list[tuple[Kernel, tuple[str, ...], str]] = [
    (_convolution, ("causal_conv1d_fn",), "causal_conv1d"),
    (_delta_rule, ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"), "fla"),
    (_delta_rule, ("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"), "fla"),
    (_state_space, ("mamba2_chunk_scan",), "mamba_ssm"),
]


@cache
def wrap_kernels(module_name: str) -> bool:
    """Patch a transformers module's recurrent functions for prefix trees. Returns whether it has any."""
    functions = vars(sys.modules[module_name])
    found = [row for row in _OVER_A_TREE if functions.keys() >= set(row[1])]
    for over_a_tree, names, package in found:
        # If the package of fused kernels is installed, transformers has already imported it.
        installed = sys.modules.get(package)
        kernels = [
            _Kernels(without_wrappers(functions[name]), functions[name] if installed else None)
            for name in names
        ]
        # Ordinary calls get the unfused code, as older transformers would hand CPU tensors to GPU kernels.
        functions.update({name: each.plain for name, each in zip(names, kernels, strict=True)})
        functions[names[0]] = partial(_call, over_a_tree, kernels)
    return bool(found)


def _call(over_a_tree: Kernel, kernels: list[_Kernels], *args: Any, **kwargs: Any) -> Any:
    tree = current_pass.get()
    return over_a_tree(tree, *kernels, *args, **kwargs) if tree else kernels[0].plain(*args, **kwargs)


def without_wrappers(function: Kernel) -> Kernel:
    """A function as transformers wrote it, without the wrappers that would swap in a fused kernel."""
    if isinstance(function, nn.Module):  # The package `kernels` wraps each replaceable function in a module.
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    plain: Kernel = inspect.unwrap(function)
    return plain
