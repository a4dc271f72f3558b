"""A tree of tokens laid out in one row, and cut into blocks that read only the keys on their own paths.

A token's keys and values live in a *slot*: its place in the row when training, its place in the
cache when sampling. Attention by blocks costs the row's length times the tree's depth.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from arbor.protocol.tokens import common_prefix

Indices = NDArray[np.int64]

MAX_BLOCK_QUERIES = 128


@dataclass(frozen=True)
class Branch:
    """`fresh` consecutive tokens to compute. `path` has the key indices of their context, then their own."""

    path: Indices
    fresh: int

    @property
    def positions(self) -> Indices:
        return np.arange(len(self.path) - self.fresh, len(self.path))

    def parts(self, size: int = MAX_BLOCK_QUERIES) -> Iterator["Branch"]:
        for start in range(len(self.path) - self.fresh, len(self.path), size):
            path = self.path[: start + size]
            yield Branch(path, len(path) - start)


@dataclass(frozen=True)
class Costs:
    """An attention kernel's overhead for each key and each block of queries, in units of one q-k score."""

    key: int
    block: int

    def of(self, queries: int, keys: int) -> int:
        return (queries + self.key) * keys + self.block


class Block:
    """Runs of tokens with similar prefixes, which attend in one masked matmul over all the keys they see."""

    def __init__(self, first: Branch) -> None:
        self.queries = first.fresh
        self.keys = len(first.path)
        self._slots = [first.path]
        # Each run of query tokens in this block, with the indices among the block's keys of those it sees.
        self._branches = [(first, np.arange(self.keys))]
        # The length of the prefix that all queries of this block share, whose keys need no mask.
        self._trunk = self.keys - first.fresh

    def absorb(self, branch: Branch, costs: Costs, most_queries: int) -> bool:
        """Add a run of tokens to this block if that is cheaper than a new block. Returns whether it did."""
        previous, previous_columns = self._branches[-1]
        shared = common_prefix(previous.path, branch.path)
        queries, keys = self.queries + branch.fresh, self.keys + len(branch.path) - shared
        apart = costs.of(self.queries, self.keys) + costs.of(branch.fresh, len(branch.path))
        if queries > most_queries or costs.of(queries, keys) > apart:
            return False
        self._slots.append(branch.path[shared:])
        self._branches.append(
            (branch, np.concatenate([previous_columns[:shared], np.arange(self.keys, keys)]))
        )
        self.queries, self.keys = queries, keys
        self._trunk = min(self._trunk, shared, len(branch.path) - branch.fresh)
        return True

    def visibility(self, window: int | None) -> tuple[Indices, NDArray[np.bool_]]:
        """The indices of the keys to read, and a mask, [queries, n], for the last n. Others need none."""
        if window:
            start = max(0, min(self._trunk, *(b.positions[0] + 1 - window for b, _ in self._branches)))
        else:
            start = self._trunk
        visible = np.zeros((self.queries, self.keys - start), dtype=np.bool_)
        row = 0
        for branch, columns in self._branches:
            distance = branch.positions[:, None] - np.arange(start, len(columns))
            seen = (distance >= 0) & (distance < (window or len(columns)))
            visible[row : row + branch.fresh, columns[start:] - start] = seen
            row += branch.fresh
        slots, read = np.concatenate(self._slots), visible.any(axis=0)
        return np.concatenate([slots[: 0 if window else start], slots[start:][read]]), visible[:, read]


def cut_into_blocks(
    branches: list[Branch], costs: Costs, most_queries: int = MAX_BLOCK_QUERIES
) -> list[Block]:
    """Group runs of tokens into one matmul each. Runs with a common prefix should be listed together."""
    blocks: list[Block] = []
    for branch in branches:
        for part in branch.parts(most_queries):
            if not (blocks and blocks[-1].absorb(part, costs, most_queries)):
                blocks.append(Block(part))
    return blocks
