"""Attention over a tree of tokens laid out in one row: each token sees its ancestors and nothing else.

A token's keys and values live in a *slot*: its place in the row when training, its place in the
cache when sampling. The row is cut into blocks, and each block reads only the slots on its own
paths, so the cost is the row's length times the tree's depth.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

Indices = NDArray[np.int64]

# Takes one layer's keys and values for the row, and gives those of every slot: [slots, heads, dim].
KeyValueStore = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

MAX_BLOCK_QUERIES = 256
# The costs that decide whether two branches share a block, counted in query-key pairs.
_COST_OF_READING_A_KEY = 8
_COST_OF_A_BLOCK = 8192


@dataclass(frozen=True)
class Branch:
    """The next `fresh` tokens of the row, which are the last ones of `path`: slots from a root down."""

    path: Indices
    fresh: int

    @property
    def positions(self) -> Indices:
        return np.arange(len(self.path) - self.fresh, len(self.path))

    def pieces(self) -> Iterator["Branch"]:
        for start in range(len(self.path) - self.fresh, len(self.path), MAX_BLOCK_QUERIES):
            path = self.path[: start + MAX_BLOCK_QUERIES]
            yield Branch(path, len(path) - start)


def common_prefix(first: Indices, second: Indices) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


class _Block:
    """Neighbouring branches that attend in one call, over the union of their paths."""

    def __init__(self, first: Branch) -> None:
        self.queries = first.fresh
        self.keys = len(first.path)
        self._slots = [first.path]
        # Each branch, and where its path lies among the block's keys.
        self._branches = [(first, np.arange(self.keys))]

    def absorb(self, branch: Branch) -> bool:
        """Take the branch in, if that is cheaper than giving it a block of its own."""
        previous, previous_columns = self._branches[-1]
        shared = common_prefix(previous.path, branch.path)
        queries, keys = self.queries + branch.fresh, self.keys + len(branch.path) - shared
        apart = _cost(self.queries, self.keys) + _cost(branch.fresh, len(branch.path))
        if queries > MAX_BLOCK_QUERIES or _cost(queries, keys) > apart:
            return False
        self._slots.append(branch.path[shared:])
        self._branches.append(
            (branch, np.concatenate([previous_columns[:shared], np.arange(self.keys, keys)]))
        )
        self.queries, self.keys = queries, keys
        return True

    def visibility(self, window: int | None) -> tuple[Indices, NDArray[np.bool_]]:
        """The slots that the block reads, and which of them each query sees."""
        visible = np.zeros((self.queries, self.keys), dtype=np.bool_)
        row = 0
        for branch, columns in self._branches:
            distance = branch.positions[:, None] - np.arange(len(columns))
            visible[row : row + branch.fresh, columns] = (distance >= 0) & (
                distance < (window or len(columns))
            )
            row += branch.fresh
        read = visible.any(axis=0)
        return np.concatenate(self._slots)[read], np.ascontiguousarray(visible[:, read])


def _cost(queries: int, keys: int) -> int:
    return (queries + _COST_OF_READING_A_KEY) * keys + _COST_OF_A_BLOCK


class TreeAttention:
    """The attention of one forward pass. It is fastest when neighbouring branches share the most."""

    def __init__(self, branches: list[Branch], store: KeyValueStore | None = None) -> None:
        self.positions = np.concatenate([branch.positions for branch in branches])
        self._store = store
        self._blocks: list[_Block] = []
        for branch in branches:
            for piece in branch.pieces():
                if not (self._blocks and self._blocks[-1].absorb(piece)):
                    self._blocks.append(_Block(piece))
        self._plans: dict[int | None, tuple[Tensor, list[Tensor]]] = {}

    def _plan(self, window: int | None, like: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The slots that all blocks read, end to end, and each block's mask. Layers share them."""
        if window not in self._plans:
            slots, visible = zip(*(block.visibility(window) for block in self._blocks), strict=True)
            masks = [
                like.new_zeros(seen.shape).masked_fill_(torch.from_numpy(~seen).to(like.device), -torch.inf)
                for seen in visible
            ]
            self._plans[window] = torch.from_numpy(np.concatenate(slots)).to(like.device), masks
        return self._plans[window]

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """All tensors are [tokens, heads, dim]."""
        query, key = query.to(value.dtype), key.to(value.dtype)
        if self._store:
            key, value = self._store(key, value)
        slots, masks = self._plan(window, value)
        widths = [mask.shape[1] for mask in masks]
        blocks = zip(
            query.split([mask.shape[0] for mask in masks]),
            key.index_select(0, slots).split(widths),
            value.index_select(0, slots).split(widths),
            masks,
            strict=True,
        )
        return torch.cat([_attend(*block, scale) for block in blocks])


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    # With key heads as the batch, grouped queries need no copy of the keys and keep the fused kernels.
    query = query.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3)
    key, value = (x.transpose(0, 1).unsqueeze(1).expand(-1, query.shape[1], -1, -1) for x in (key, value))
    output = scaled_dot_product_attention(query, key, value, attn_mask=mask, scale=scale)
    return output.permute(2, 0, 1, 3).flatten(1, 2)


def tree_attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree: TreeAttention,
    windows: list[int | None],
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """The function that transformers' attention layers call, with [1, heads, tokens, dim] tensors."""
    if attention_mask is not None or any(extras.get(name) is not None for name in ("softcap", "s_aux")):
        raise NotImplementedError("its attention changes the scores in a way of its own")
    layer: Any = module
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    return tree(query, key, value, scaling, windows[layer.layer_idx]).unsqueeze(0), None
