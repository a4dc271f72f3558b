"""Faster ways to compute parts of a model. Each is used only once it has agreed with the plain way.

A CPU takes the plain paths, since compiling gains nothing there.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

log = logging.getLogger(__name__)

T = TypeVar("T")

# The fewest tokens to test optimised kernels on, since the compiler tunes for the first sizes it meets.
PROBE_TOKENS = 512
# Relative errors allowed to a fast path. Rounding stays well within them, and a broken kernel does not.
_BOUND_IN_16_BITS, _BOUND_IN_32_BITS = 0.2, 0.01


class FastPaths:
    """Records which optimised kernels matched the plain code for one model, and why the others failed."""

    def __init__(self) -> None:
        self.proven: set[str] = set()
        self.faults: dict[str, str] = {}
        self.is_proving = False

    @contextmanager
    def proving(self) -> Iterator[None]:
        """Within this context, `run` tests each optimised kernel by comparing it with the plain code."""
        self.is_proving = True
        try:
            yield
        finally:
            self.is_proving = False

    def run(
        self, name: str, plain: Callable[..., T], fast: Callable[..., T] | None, *args: Any, **kwargs: Any
    ) -> T:
        """Call `fast` if it has matched `plain` in a trial, else `plain`. A missing kernel is None."""
        if fast is None:
            return plain(*args, **kwargs)
        if self.is_proving:
            self.prove(name, partial(_compare, plain, fast, args, kwargs))
        return (fast if name in self.proven else plain)(*args, **kwargs)

    def prove(self, name: str, trial: Callable[[], None]) -> None:
        """Turn on the optimisation `name` and run `trial`. It is turned off again if that raises."""
        if name not in self.faults:
            self.proven.add(name)
            try:
                trial()
            # Running out of memory does not show that the optimisation is wrong, so it may be retried.
            except torch.OutOfMemoryError:
                self.proven.discard(name)
                raise
            except Exception as error:
                self.give_up(name, error)

    def give_up(self, name: str, error: Exception) -> None:
        log.warning("Doing without %s", name, exc_info=error)
        self.proven.discard(name)
        self.faults[name] = str(error).strip().partition("\n")[0] or repr(error)

    def warnings(self, activity: str) -> list[str]:
        return [f"{activity} is slower without {name}: {fault}" for name, fault in self.faults.items()]


def require_agreement(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Raise if two results differ by more than rounding in `dtype`, the narrowest of their inputs."""
    finite = expected.isfinite()  # A grammar makes some logprobs infinite.
    error, size = (each.where(finite, 0).float().norm() for each in (actual - expected, expected))
    if not error <= (_BOUND_IN_16_BITS if dtype.itemsize < 4 else _BOUND_IN_32_BITS) * size:
        raise ArithmeticError(f"its results are off by {float(error / size):.0%}")


def _compare(plain: Callable[..., Any], fast: Callable[..., Any], args: Any, kwargs: Any) -> None:
    floats = [each.dtype for each in _tensors((args, kwargs)) if each.is_floating_point()]
    narrowest = min(floats, key=lambda dtype: dtype.itemsize)
    expected, actual = (_outputs_and_gradient(function, args, kwargs) for function in (plain, fast))
    for ours, theirs in zip(actual, expected, strict=True):
        require_agreement(ours, theirs, narrowest)


def _outputs_and_gradient(function: Callable[..., Any], args: Any, kwargs: Any) -> list[Tensor]:
    """Call a function forward and backward on detached inputs, leaving the surrounding pass untouched."""
    args, kwargs = tree_map_only(Tensor, lambda x: x.detach().requires_grad_(x.requires_grad), (args, kwargs))
    # These no-op hooks hide this extra call from gradient checkpointing, which counts the tensors saved.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        outputs = _tensors(function(*args, **kwargs))
    inputs = [each for each in _tensors((args, kwargs)) if each.requires_grad]
    ends = [each for each in outputs if each.requires_grad]
    if inputs and ends:
        # Outputs are weighted unevenly, since the plain sum of a norm or a softmax has a gradient of zero.
        weights = [torch.arange(x.numel(), device=x.device).cos().view(x.shape).to(x.dtype) for x in ends]
        gradients = torch.autograd.grad(ends, inputs, weights, materialize_grads=True)
        # The gradients are compared as one vector, since one that nearly cancels out is mostly rounding.
        outputs.append(torch.cat([each.flatten() for each in gradients]))
    return [each.detach() for each in outputs]


def _tensors(values: Any) -> list[Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, Tensor)]
