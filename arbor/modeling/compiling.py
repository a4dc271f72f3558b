"""Compiling a function once, for any number of tokens."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from arbor.modeling.fast_paths import PROBE_TOKENS, FastPaths

T = TypeVar("T")

# torch.compile's mode after the startup trial: a call that would need recompiling runs eagerly instead.
_OUTSIDE_A_PROOF = "eager_on_recompile"


@functools.cache
def compiled(function: Callable[..., Any], dynamic: bool = False) -> Callable[..., Any]:
    # Importing the compiler's settings takes a second, which a process on a CPU never needs to spend.
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config
    from torch.fx.experimental import _config as shapes_config

    # A function is compiled once for each model, precision and mode, which exceeds torch's limit of 8.
    torch._dynamo.config.recompile_limit = 256
    # Floats are compiled as constants, since FlexAttention does not compile with a variable cap on scores.
    torch._dynamo.config.specialize_float = True
    # Duck shaping assumes that sizes equal at compile time stay equal, and recompiles when they differ.
    shapes_config.use_duck_shape = False
    # Donating saved tensors forbids a second backward pass, which float16 training needs after an overflow.
    autograd_config.donated_buffer = False
    # Mixed-order reduction is valid only for some numbers of tokens, so the others would run uncompiled.
    inductor_config.triton.mix_order_reduction = False
    return torch.compile(function, dynamic=dynamic, fullgraph=True)


def for_any_length(function: Callable[..., T], paths: FastPaths) -> Callable[..., T]:
    """Compile a function, but only during the startup trial, so that compiling never stalls real work."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if paths.is_proving:
            for each in tree_leaves((args, kwargs)):
                if isinstance(each, Tensor):
                    _mark_token_axes(each)
            return compiled(function)(*args, **kwargs)
        with torch.compiler.set_stance(_OUTSIDE_A_PROOF):
            return compiled(function)(*args, **kwargs)

    return call


def run_compiled(paths: FastPaths, name: str, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Call a function compiled if the optimisation `name` passed its trial, and otherwise uncompiled."""
    return paths.run(name, function, for_any_length(function, paths), *args, **kwargs)


def _mark_token_axes(tensor: Tensor) -> None:
    """Mark only the axes that count tokens as dynamic. Constant heads and features give faster kernels."""
    for axis, size in enumerate(tensor.shape):
        if axis == 0 or (size >= PROBE_TOKENS and axis < tensor.ndim - 1):
            torch._dynamo.maybe_mark_dynamic(tensor, axis)
