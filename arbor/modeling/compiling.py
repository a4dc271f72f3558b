"""Compiling a function once, for any number of tokens."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from arbor.modeling.fast_paths import PROBE_TOKENS, FastPaths

T = TypeVar("T")

# What a call does that no compiled variant fits, such as one on a single token.
_OUTSIDE_A_PROOF = "eager_on_recompile"


@functools.cache
def compiled(function: Callable[..., Any], dynamic: bool = False) -> Callable[..., Any]:
    # Importing these takes a second, which a CPU never needs to spend.
    from torch._functorch import config as autograd_config
    from torch._inductor import config as inductor_config
    from torch.fx.experimental import _config as shapes_config

    # A function has a variant for each model, precision and mode, and torch's own limit is 8.
    torch._dynamo.config.recompile_limit = 256
    # FlexAttention's kernel does not compile with a cap on the scores that is a variable.
    torch._dynamo.config.specialize_float = True
    # Otherwise sizes that happen to be equal in a probe are compiled anew once they differ.
    shapes_config.use_duck_shape = False
    # Otherwise the backward pass overwrites what it needs, and float16 may have to do it twice.
    autograd_config.donated_buffer = False
    # This fusion holds only on one side of some number of tokens, so the other side would run uncompiled.
    inductor_config.triton.mix_order_reduction = False
    return torch.compile(function, dynamic=dynamic, fullgraph=True)


def for_any_length(function: Callable[..., T], paths: FastPaths) -> Callable[..., T]:
    """It is compiled only during a proof, so nothing waits for the compiler in the middle of a run."""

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
    """Call a function in its compiled form if the fast path `name` is proven, and otherwise as it is."""
    return paths.run(name, function, for_any_length(function, paths), *args, **kwargs)


def _mark_token_axes(tensor: Tensor) -> None:
    """Heads and features stay constants, which makes for faster kernels."""
    for axis, size in enumerate(tensor.shape):
        if axis == 0 or (size >= PROBE_TOKENS and axis < tensor.ndim - 1):
            torch._dynamo.maybe_mark_dynamic(tensor, axis)
