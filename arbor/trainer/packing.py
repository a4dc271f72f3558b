"""Dividing a batch among ranks and micro-batches, so that a rank computes each of its tokens only once."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from arbor.modeling.blocks import Indices
from arbor.protocol.messages import TrainingSequence
from arbor.protocol.pass_costs import pass_time
from arbor.trainer.tree import NO_SLOTS, Tree

# The recurrent states saved for one turn take about as much memory as this many tokens' activations.
_TOKENS_FOR_STATES = 16


class Span(NamedTuple):
    """The range of micro-batches, first to last, that use the tokens of one forward pass."""

    first: int
    last: int
    # If the tokens are too many for one pass, their parts are numbered up to -1, or a micro-batch's up to 0.
    part: int = 0

    @property
    def is_prefix(self) -> bool:
        return self.first < self.last or self.is_part

    @property
    def is_part(self) -> bool:
        """Whether the pass keeps no activations, and is therefore repeated before its backward pass."""
        return self.part < 0

    @property
    def order(self) -> tuple[int, int, int]:
        """A key that sorts each pass after those that it continues."""
        return self.first, -self.last, self.part

    def covers(self, other: "Span") -> bool:
        return self.order <= other.order and other.last <= self.last


@dataclass(frozen=True)
class Packing:
    """How one rank's share of a batch is divided into micro-batches and forward passes."""

    # For each micro-batch, the indices of its sequences in the batch.
    micro_batches: list[list[int]]
    # Each forward pass's token indices, keyed by the micro-batches that use them. Empty with no prefix tree.
    pieces: dict[Span, Indices]
    # For each micro-batch, the number of tokens whose activations are held while it is computed.
    loads: list[int]

    def load(self, span: Span) -> int:
        return max(self.loads[span.first : span.last + 1])

    def cut(self, longest: int, size: int) -> "Packing":
        """Cut the passes of micro-batches with more than `longest` tokens into parts of at most `size`."""
        pieces = {}
        for span, slots in self.pieces.items():
            if self.load(span) <= longest:
                pieces[span] = slots
                continue
            parts = np.array_split(slots, math.ceil(len(slots) / size) or 1)
            numbered = enumerate(parts, -len(parts) + (0 if span.is_prefix else 1))
            pieces |= {span._replace(part=number): part for number, part in numbered}
        return replace(self, pieces=pieces)


class Packer:
    def __init__(
        self,
        batch: list[TrainingSequence],
        takes_trees: bool = True,
        recurrent: bool = False,
        with_last: bool = False,
    ) -> None:
        self._batch, self._takes_trees = batch, takes_trees
        self._tokens_for_states = _TOKENS_FOR_STATES if recurrent else 0
        self.tree = Tree([turn for sequence in batch for turn in sequence.turns], with_last)
        bounds = list(pairwise([0, *accumulate(len(sequence.turns) for sequence in batch)]))
        # For each sequence and turn, the prefix-tree indices of the tokens that predict its completion.
        self.predicting = [self.tree.predicting[start:end] for start, end in bounds]
        self._ends = [self.tree.ends[start:end] for start, end in bounds]

    def pack(self, budget: int, rank: int = 0, ranks: int = 1) -> Packing:
        """Cut a rank's share into micro-batches of about `budget` tokens, never splitting a sequence."""
        total = sum(self._new_tokens.values())
        done = room = 0
        batches: list[list[int]] = []
        loads: list[int] = []
        # For each token of the prefix tree, the first and the last micro-batch so far that need it, or -1.
        first, last = np.full((2, len(self.tree.tokens)), -1)
        for index, added in self._new_tokens.items():
            owner = min(int((done + added / 2) * ranks / total), ranks - 1)
            done += added
            if owner != rank:
                continue
            slots = self._slots(index)
            cost = self._cost(index, slots[last[slots] < len(batches) - 1])
            if not batches or cost > room:
                cost = self._cost(index, slots)
                # A long prompt may exceed the budget, or each of its completions would need a micro-batch.
                room = max(budget, cost + budget // 2) if self._takes_trees else budget
                batches.append([])
                loads.append(0)
            batches[-1].append(index)
            room -= cost
            loads[-1] += cost
            first[slots[first[slots] < 0]] = len(batches) - 1
            last[slots] = len(batches) - 1
        pieces = _with_small_prefixes_joined(_pieces(first, last), most_added=budget // 4)
        # A shared prefix takes memory from its first micro-batch to its last, even in those not using it.
        held = np.zeros(len(batches), int)
        for span, slots in pieces.items():
            held[span.first : span.last + 1] += len(slots)
        return Packing(batches, pieces, np.maximum(held, loads).tolist())

    def without_prefixes(self, packing: Packing) -> Packing:
        """Make each micro-batch compute its shared prefixes itself, so nothing is held between them."""
        pieces = {
            Span(number, number): np.unique(np.concatenate([self._slots(index) for index in indices]))
            for number, indices in enumerate(packing.micro_batches)
        }
        return replace(packing, pieces=pieces)

    def with_or_without_prefixes(self, packing: Packing, overhead_tokens: int) -> Packing:
        """Choose the faster: computing shared prefixes once, or again in each micro-batch that has them."""

        def time(choice: Packing) -> float:
            return sum(pass_time(len(slots), overhead_tokens) for slots in choice.pieces.values())

        return min(packing, self.without_prefixes(packing), key=time) if overhead_tokens else packing

    def repeats(self, indices: Iterable[int]) -> Indices:
        """For each token of the prefix tree, how many copies these sequences would have without sharing."""
        repeats = np.zeros(len(self.tree.tokens), np.int64)
        for index in indices:
            covered = NO_SLOTS
            for end in sorted(self._ends[index], reverse=True):
                if end not in covered:
                    path = self.tree.paths_to([end])
                    repeats[path] += 1
                    covered = np.concatenate([covered, path])
        return repeats

    @cached_property
    def _new_tokens(self) -> dict[int, int]:
        """How many new tokens each sequence adds, in an order that keeps similar sequences together."""
        added, seen = {}, np.zeros(len(self.tree.tokens), bool)
        for index in sorted(range(len(self._batch)), key=self._ends.__getitem__):
            slots = self._slots(index)
            added[index] = self._cost(index, slots[~seen[slots]])
            seen[slots] = True
        return added

    def _slots(self, index: int) -> Indices:
        return self.tree.paths_to(self._ends[index]) if self._takes_trees else NO_SLOTS

    def _cost(self, index: int, new_slots: Indices) -> int:
        turns = self._batch[index].turns
        if self._takes_trees:
            return len(new_slots) + self._tokens_for_states * len(turns)
        return sum(len(turn.tokens) - 1 for turn in turns)


def _pieces(first: Indices, last: Indices) -> dict[Span, Indices]:
    """Group token indices by the first and last micro-batch that need them. -1 marks other ranks' tokens."""
    order = np.lexsort((last, first))[np.count_nonzero(first < 0) :]
    parts = np.split(order, 1 + np.flatnonzero(np.diff(first[order]) | np.diff(last[order])))
    return {Span(int(first[part[0]]), int(last[part[0]])): part for part in parts if len(part)}


def _with_small_prefixes_joined(pieces: dict[Span, Indices], most_added: int) -> dict[Span, Indices]:
    """Compute all shared prefixes in one forward pass if only one is long, to save passes' overhead."""
    shared = {span: slots for span, slots in pieces.items() if span.first < span.last}
    sizes = [len(slots) for slots in shared.values()]
    if not shared or sum(sizes) - max(sizes) > most_added:
        return pieces
    whole = Span(min(span.first for span in shared), max(span.last for span in shared))
    own = {span: slots for span, slots in pieces.items() if span not in shared}
    return own | {whole: np.sort(np.concatenate(list(shared.values())))}
