"""Turns merged into a trie, which holds a shared prefix once. A token's index in the trie is its *slot*."""

from collections.abc import Iterable

import numpy as np

from arbor.modeling.blocks import Branch, Indices
from arbor.protocol.messages import Turn
from arbor.protocol.tokens import TOKEN_TYPE, Ints, common_prefix

NO_SLOTS: Indices = np.arange(0)


def input_tokens(turn: Turn, with_last: bool = False) -> Ints:
    """A turn's input tokens. The last is only a target, so it is left out unless `with_last` is set."""
    tokens = turn.tokens.array()
    return tokens if with_last else tokens[:-1]


def _sort_key(turn: Turn, with_last: bool) -> list[bytes]:
    """A key that sorts turns as their input tokens would, without copying the tokens."""
    *chunks, last = turn.tokens.chunks()
    if not with_last:
        last = last[: -TOKEN_TYPE.itemsize]
    return [*chunks, last] if last else chunks


class Tree:
    """A trie of turns' tokens, in which the tokens' indices, or *slots*, are numbered depth first."""

    def __init__(self, turns: list[Turn], with_last: bool = False) -> None:
        # For each turn, the indices of the tokens that predict its completion, and of its last input token.
        self.predicting, self.ends = [NO_SLOTS] * len(turns), [0] * len(turns)
        tokens, parents = [np.zeros(0, np.int32)], [NO_SLOTS]
        previous, path, size = np.zeros(0, np.int32), np.array([-1]), 0
        # Turns are sorted, so that each shares its longest prefix with the turn just before it.
        for index in sorted(range(len(turns)), key=lambda index: _sort_key(turns[index], with_last)):
            turn = turns[index]
            row = input_tokens(turn, with_last)
            shared = common_prefix(previous, row)
            new_slots = np.arange(size, size + len(row) - shared)
            path = np.concatenate([path[: 1 + shared], new_slots])
            tokens.append(row[shared:].copy())
            parents.append(path[shared:-1].copy())
            self.predicting[index] = path[turn.prompt_length : len(turn.tokens)].copy()
            self.ends[index] = int(path[-1])
            previous, size = row, size + len(new_slots)
        # For each node of the prefix tree, its token id and its parent's index, which is -1 at a root.
        self.tokens, self.parents = np.concatenate(tokens), np.concatenate(parents)
        slots = np.arange(size)
        # For each token, the first index of its chain: a run in which each token is the next one's parent.
        self._straight_from = np.maximum.accumulate(np.where(self.parents == slots - 1, 0, slots))

    def paths_to(self, ends: Iterable[int]) -> Indices:
        """The indices of the tokens in `ends` and of all their ancestors, in ascending order."""
        reach: dict[int, int] = {}
        for slot in ends:
            while slot >= 0:
                start = int(self._straight_from[slot])
                known = start in reach
                reach[start] = max(reach.get(start, 0), slot)
                slot = -1 if known else self.parents[start]
        return np.concatenate(
            [NO_SLOTS, *(np.arange(start, end + 1) for start, end in sorted(reach.items()))]
        )

    def branches(self, slots: Indices) -> list[Branch]:
        """Cut ascending token indices into runs, wherever a token is not the child of the one before it."""
        parts = np.split(slots, 1 + np.flatnonzero(self.parents[slots[1:]] != slots[:-1]))
        return [Branch(self.paths_to(part[-1:]), len(part)) for part in parts]
