"""Tree attention through FlexAttention's block-sparse kernel, for training on CUDA."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from arbor.modeling.attention import Attention, ScoreSettings, TreeAttention
from arbor.modeling.blocks import Branch
from arbor.modeling.compiling import compiled
from arbor.modeling.fast_paths import FastPaths
from arbor.modeling.tensors import send

TILE = 128


def _kernel() -> Any:
    return compiled(flex_attention, dynamic=True)


def _whole_tiles(tokens: int) -> int:
    """Round a length up to 2 or more FlexAttention blocks, so that one compiled kernel fits all lengths."""
    return TILE * max(2, math.ceil(tokens / TILE))


class FlexTreeAttention(Attention[BlockMask]):
    """FlexAttention over a prefix tree in depth-first order, where each key's queries are one range."""

    def plan(self, window: int | None, like: Tensor) -> BlockMask:
        queries, slots = len(self.positions), 1 + max(int(branch.path.max()) for branch in self.branches)
        # At least one padding key is added, so that padding queries have something to attend to.
        rows, columns = _whole_tiles(queries), _whole_tiles(slots + 1)
        depth = np.pad(self.positions, (0, rows - queries))
        # For each key: the first and last query that sees it, and the last position whose window has it.
        first, last, reach = np.full(columns, rows), np.full(columns, -1), np.zeros(columns, np.int64)
        first[-1], last[-1] = queries, rows - 1
        end = 0
        for branch in self.branches:
            start, end = end, end + branch.fresh
            own_row = np.arange(end - len(branch.path), end).clip(min=start)
            first[branch.path], last[branch.path] = np.minimum(first[branch.path], own_row), end - 1
            reach[branch.path] = np.arange(len(branch.path)) + (window or columns) - 1

        def bounds(values: NDArray[np.int64]) -> NDArray[np.int64]:
            return np.stack([values.reshape(-1, TILE).min(1), values.reshape(-1, TILE).max(1)])

        # The block mask has a row for each block of queries, and a column for each block of keys.
        (top, bottom), (shallowest, deepest) = bounds(np.arange(rows))[..., None], bounds(depth)[..., None]
        (least_first, most_first), (least_last, most_last) = bounds(first), bounds(last)
        least_reach, most_reach = bounds(reach)
        some = (least_first <= bottom) & (top <= most_last) & (shallowest <= most_reach)
        every = (most_first <= top) & (bottom <= least_last) & (deepest <= least_reach)

        def listed(tiles: NDArray[np.bool_]) -> list[Tensor]:
            parts = tiles.sum(1), np.argsort(~tiles, axis=1, kind="stable")
            return [send(part, like.device, torch.int32)[None, None] for part in parts]

        # The mask's per-token arrays share one table, as torch's CPU compiler confuses several dynamic sizes.
        table = np.zeros((4, max(rows, columns)), np.int32)
        table[:3, :columns], table[3, :rows] = (first, last, reach), depth
        facts = send(table, like.device)
        torch._dynamo.mark_static(facts, 0)

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            firsts, lasts, reaches, depths = facts[0], facts[1], facts[2], facts[3]
            return (firsts[key] <= query) & (query <= lasts[key]) & (depths[query] <= reaches[key])

        counts, tiles, full_counts, full_tiles = *listed(some & ~every), *listed(every)
        return BlockMask.from_kv_blocks(counts, tiles, full_counts, full_tiles, TILE, sees)

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreSettings, plan: BlockMask
    ) -> Tensor:
        rows, columns = plan.shape[-2:]
        # `contiguous` is needed since padding by zero keeps the strides, which would force a recompilation.
        padded = (
            pad(tensor, (0, 0, 0, 0, 0, size - len(tensor))).contiguous().transpose(0, 1)[None]
            for tensor, size in ((query, rows), (key, columns), (value, columns))
        )
        kernel = functools.partial(
            _kernel(),
            *padded,
            _capping(scoring.cap),
            block_mask=plan,
            scale=scoring.scale,
            enable_gqa=True,
            # Lengths are padded to whole blocks. Saying so spares the kernel a bounds check at each access.
            kernel_options={"IS_DIVISIBLE": True},
        )
        if scoring.sinks is None:
            output: Tensor = kernel()
        else:
            output, totals = kernel(return_aux=AuxRequest(lse=True))
            output = output * (totals.lse - scoring.sinks[:, None]).sigmoid()[..., None].to(output.dtype)
        return output.squeeze(0).transpose(0, 1)[: len(query)]


@functools.cache
def _capping(cap: float | None) -> Callable[..., Tensor] | None:
    return (lambda score, *_: (score / cap).tanh() * cap) if cap else None


class FlexIfProven(TreeAttention):
    """Uses FlexAttention once it has matched the plain attention in a trial, and the plain one otherwise."""

    def __init__(self, paths: FastPaths, branches: list[Branch]) -> None:
        super().__init__(branches)
        self._paths, self._flex = paths, FlexTreeAttention(branches)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreSettings) -> Tensor:
        return self._paths.run("FlexAttention", super().__call__, self._flex, query, key, value, scoring)
