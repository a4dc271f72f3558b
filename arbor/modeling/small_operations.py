"""Compiles a model's norms, gates and rotary embedding, each of which is several kernels as it is written.

Compiling whole layers gains little more, takes three times as long, and would depend on the adapter.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from arbor.modeling.compiling import run_compiled
from arbor.modeling.experts import is_experts
from arbor.modeling.fast_paths import FastPaths
from arbor.modeling.mixers import without_wrappers
from arbor.modeling.tree_pass import current_pass

_NORMS, _GATES, _ROTARY = "compiled norms", "compiled gates", "the compiled rotary embedding"


def compile_small_operations(module: nn.Module, paths: FastPaths) -> None:
    """Compile norms, MLP gates and the rotary embedding. Each is used once it matches the plain code."""
    for part in module.modules():
        kind: Any = type(part)
        # Only transformers' norms are compiled, since each of torch's own is one kernel already.
        if "Norm" in kind.__name__ and kind.__module__.startswith("transformers"):
            vars(part)["forward"] = partial(run_compiled, paths, _NORMS, kind.forward, part)
        elif _is_gated_mlp(part):
            gate = partial(run_compiled, paths, _GATES, _gate, part.act_fn)
            vars(part)["forward"] = partial(_gated_mlp, part, gate)
        elif is_experts(part):
            vars(part)["_apply_gate"] = partial(run_compiled, paths, _GATES, kind._apply_gate, part)
    _wrap_rotary_embedding(type(module).__module__)


def _gate(activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up


def _gated_mlp(mlp: Any, gate: Callable[[Tensor, Tensor], Tensor], input: Tensor) -> Tensor:
    output: Tensor = mlp.down_proj(gate(mlp.gate_proj(input), mlp.up_proj(input)))
    return output


def _is_gated_mlp(part: nn.Module) -> bool:
    """Whether a module computes exactly down(act(gate(x)) * up(x)), tested with stand-ins for its layers."""
    parts = {"gate_proj": torch.sinh, "up_proj": torch.cosh, "down_proj": torch.neg, "act_fn": torch.abs}
    if not all(hasattr(part, name) for name in parts):
        return False
    stand_in: Any = SimpleNamespace(**parts)
    input = torch.linspace(-9, 9, 8)
    try:
        output = type(part).forward(stand_in, input)
    except (AttributeError, TypeError):
        return False
    return torch.equal(output, _gated_mlp(stand_in, partial(_gate, stand_in.act_fn), input))


@cache
def _wrap_rotary_embedding(module_name: str) -> None:
    """Patch the rotary function in a transformers module, once for all models of that architecture."""
    functions = vars(sys.modules[module_name])
    if "apply_rotary_pos_emb" in functions:
        functions["apply_rotary_pos_emb"] = partial(
            _rotate, without_wrappers(functions["apply_rotary_pos_emb"])
        )


def _rotate(plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not (tree := current_pass.get()):
        return plain(*args, **kwargs)
    return run_compiled(tree.fast_paths, _ROTARY, plain, *args, **kwargs)
