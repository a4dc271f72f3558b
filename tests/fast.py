"""What lets a CPU take the paths of a GPU."""

import functools
import re

import torch
from torch.nn.attention import flex_attention
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from arbor.modeling import compiling, tensors
from arbor.modeling.attention import softmax_with_sinks
from arbor.worker import attention_kernel, forward_passes, prepacking

aten = torch.ops.aten
# On a GPU, these wait for the device or copy from the host. A capture can do neither.
_NOT_IN_A_GRAPH = {aten.item, aten._local_scalar_dense, aten.is_nonzero, aten.nonzero, aten.equal}
_NOT_IN_A_GRAPH |= {aten.masked_select, aten.bincount, aten._unique2, aten.lift_fresh}


_SINGLE_TOKEN = re.compile(r"'fail_on_recompile'.*(: \d <= |\) != 1 )", re.DOTALL)


def turn_on(monkeypatch, backend="aot_eager"):
    """That backend has the compiler's guards and its rules for the backward pass, and builds no kernels."""
    monkeypatch.setattr(tensors, "HAS_FAST_PATHS", {"cpu"})
    monkeypatch.setattr(torch, "compile", functools.partial(_compile, torch.compile, backend))
    monkeypatch.setattr(compiling, "_OUTSIDE_A_PROOF", "fail_on_recompile")
    compiling.compiled.cache_clear()
    torch.compiler.reset()
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(forward_passes, "GraphRecorder", GraphRecorder)
    monkeypatch.setattr(prepacking, "_layers_to_pack", lambda _: [])
    for name in ("_attend", "_join"):
        monkeypatch.setattr(attention_kernel, name, _TapedKernel(getattr(attention_kernel, name)))


def _compile(compile, chosen, function, **options):
    """A call that no variant fits would quietly run uncompiled. Here only one on a single token may."""
    if "backend" in options:  # torch's own use.
        return compile(function, **options)
    # The real compiler has no backward pass of FlexAttention for a CPU.
    compiled = compile(function, backend="aot_eager" if "flex" in function.__name__ else chosen, **options)

    def call(*arguments, **keywords):
        try:
            return _as_one_operation(compiled, *arguments, **keywords)
        except RuntimeError as error:
            if not _SINGLE_TOKEN.search(str(error)):
                raise
            return function(*arguments, **keywords)

    return call


def _as_one_operation(function, *arguments, **options):
    if not Tape.under_way:
        return function(*arguments, **options)
    with _disable_current_modes():
        result = function(*arguments, **options)
    Tape.under_way.entries.append((function, arguments, options, result))
    return result


def dense_attend(query, keys, values, scoring, tiles):
    """The attention kernel's result from the same table, far sooner than by Triton's interpreter."""
    distance = tiles.positions[:, None] - torch.arange(tiles.table.shape[1])
    seen = (distance >= 0) & (distance < (scoring.window or tiles.table.shape[1]))
    slots, group = tiles.table[tiles.lanes], query.shape[1] // keys.shape[1]
    key, value = (
        x[slots].where(seen[..., None, None], 0).float().repeat_interleave(group, 2) for x in (keys, values)
    )
    scores = scoring.capped(torch.einsum("qhd,qkhd->qhk", query.float(), key) * scoring.scale)
    sinks = None if scoring.sinks is None else scoring.sinks[:, None]
    weights, _ = softmax_with_sinks(scores.masked_fill(~seen[:, None], -torch.inf), sinks)
    return torch.einsum("qhk,qkhd->qhd", weights, value).to(query.dtype)


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it repeats operations on the same memory, without the Python around them."""

    under_way = None

    def __init__(self):
        super().__init__()
        self.entries = []

    def __enter__(self):
        Tape.under_way = self
        return super().__enter__()

    def __exit__(self, *error):
        Tape.under_way = None
        return super().__exit__(*error)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation.overloadpacket not in _NOT_IN_A_GRAPH, f"{operation} cannot be captured"
        result = operation(*arguments, **options or {})
        self.entries.append((operation, arguments, options or {}, result))
        return result

    def replay(self):
        for operation, arguments, options, result in self.entries:
            again = operation(*arguments, **options)
            for old, new in zip(tree_leaves(result), tree_leaves(again), strict=True):
                if isinstance(old, torch.Tensor) and not old.is_set_to(new):
                    old.copy_(new)

    def outline(self):
        """Each operation with its constants, its tensors' shapes, and the addresses of those from outside."""
        made = set()

        def describe(value):
            if not isinstance(value, torch.Tensor):
                return value
            return value.shape, value.stride(), None if _memory(value) in made else value.data_ptr()

        for operation, arguments, options, result in self.entries:
            inputs = tree_leaves((arguments, options))
            yield str(operation), [describe(each) for each in inputs]
            made |= {_memory(each) for each in tree_leaves(result)} - {_memory(each) for each in inputs}


def _memory(value):
    return value.untyped_storage().data_ptr() if isinstance(value, torch.Tensor) else None


class _TapedKernel:
    def __init__(self, kernel):
        self._kernel = kernel

    def __getitem__(self, grid):
        return functools.partial(_as_one_operation, self, grid)

    def __call__(self, grid, *arguments, **options):
        self._kernel[grid](*arguments, **options)


class GraphRecorder:
    def __init__(self, device):
        self.side_stream = torch.cpu.Stream()
        # Each function that it was given.
        self.recorded = []

    def record(self, compute):
        compute()
        with Tape() as tape:
            result = compute()
        self.recorded.append(compute)
        return lambda: (tape.replay(), result)[1]
