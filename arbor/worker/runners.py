"""The two ways to advance a batch of sequences: as one tree over a shared cache, or row by row."""

from array import array
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from arbor.modeling.adapters import Adapter
from arbor.modeling.blocks import Branch
from arbor.modeling.model import LanguageModel
from arbor.modeling.tensors import padded
from arbor.worker.attention import CachedAttention
from arbor.worker.prefix_cache import Node, PrefixCache
from arbor.worker.sequence import Sequence

# Longer prompts are read over several passes, which bounds activations and lets decoding go on.
TOKENS_PER_PASS = 2048
_TOKENS_RESERVED_AHEAD = 256


class Runner(Protocol):
    def advance(self, batch: list[Sequence]) -> dict[Sequence, Tensor]:
        """Work on sequences of one adapter, given in the order of their places.

        Returns the last hidden state of those that are ready for their next token.
        """

    def release(self, sequence: Sequence) -> None: ...

    def forget(self, adapter: Adapter) -> None:
        """Drop what was computed with this adapter."""


@dataclass
class _Cursor:
    """How far into its trie a sequence has come."""

    node: Node
    slots: "array[int]" = field(default_factory=lambda: array("q"))


class TreeRunner:
    """Prefill and decoding are the same here: each sequence walks down the trie and adds what is missing."""

    def __init__(self, model: LanguageModel, capacity: int) -> None:
        self._model = model
        self._capacity = capacity
        self._cache = PrefixCache(capacity)
        # Each adapter has a trie of its own, so none can see another's state.
        self._roots: WeakKeyDictionary[Adapter, Node] = WeakKeyDictionary()
        self._cursors: dict[Sequence, _Cursor] = {}
        self._layers: list[tuple[Tensor, Tensor]] = []

    def advance(self, batch: list[Sequence]) -> dict[Sequence, Tensor]:
        fresh: dict[Sequence, list[Node]] = {}
        planned: set[Node] = set()
        ready = []
        for sequence in batch:
            cursor = self._follow_cache(sequence)
            missing = sequence.tokens[len(cursor.slots) :]
            if not self._make_room(sequence, len(missing)):
                self.release(sequence)
                break
            nodes = []
            decoding = len(missing) == 1
            for token in missing if decoding else missing[: max(0, TOKENS_PER_PASS - len(planned))]:
                cursor.node = self._cache.grow(cursor.node, token)
                cursor.slots.append(cursor.node.slot)
                nodes.append(cursor.node)
            if not missing and cursor.node not in planned:
                nodes = [cursor.node]  # The cache holds keys and values, but no hidden state.
            if nodes:
                fresh[sequence] = nodes
                planned.update(nodes)
            if len(cursor.slots) == len(sequence.tokens):
                ready.append(sequence)
        if not fresh:
            return {}
        states = self._compute(fresh)
        return {sequence: states[self._cursors[sequence].node] for sequence in ready}

    def release(self, sequence: Sequence) -> None:
        if cursor := self._cursors.pop(sequence, None):
            self._cache.release(cursor.node)

    def forget(self, adapter: Adapter) -> None:
        if root := self._roots.pop(adapter, None):
            self._cache.forget(root)

    def _follow_cache(self, sequence: Sequence) -> _Cursor:
        if sequence not in self._cursors:
            self._cursors[sequence] = _Cursor(self._roots.setdefault(sequence.adapter, Node()))
        cursor = self._cursors[sequence]
        start = len(cursor.slots)
        for token in sequence.tokens[start:]:
            if not (child := self._cache.follow(cursor.node, token)):
                break
            cursor.node = child
            cursor.slots.append(child.slot)
        if not start and not sequence.logprobs:
            sequence.cached_tokens = len(cursor.slots)
        return cursor

    def _make_room(self, sequence: Sequence, slots: int) -> bool:
        """Preempt those behind it as needed. They start over later, and the first always advances."""
        while self._cache.available < slots:
            last = max(self._cursors, key=lambda other: other.place)
            if last is sequence:
                return False
            self.release(last)
        return True

    def _compute(self, fresh: dict[Sequence, list[Node]]) -> dict[Node, Tensor]:
        """Run the fresh tokens as one row, and give the state at the end of each sequence's part."""
        order = sorted(fresh, key=lambda sequence: sequence.tokens)
        row = [node for sequence in order for node in fresh[sequence]]
        padding = padded(len(row), self._model.device) - len(row)
        row += row[-1:] * padding
        slots = torch.tensor([node.slot for node in row], device=self._model.device)
        layers = iter(self._layers.copy())

        def store(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            keys, values = next(layers, None) or self._add_layer(key, value)
            return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)

        branches = [
            Branch(np.array(self._cursors[sequence].slots), len(fresh[sequence])) for sequence in order
        ]
        attention = CachedAttention(branches, store)
        attention.positions = np.pad(attention.positions, (0, padding), "edge")
        states = self._model.tree_states([node.token for node in row], attention)
        return dict(zip(row, states, strict=True))

    def _add_layer(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = (like.new_empty(self._capacity, *like.shape[1:]) for like in (key, value))
        self._layers.append((keys, values))
        return keys, values


class RowRunner:
    """For models that a tree cannot express. Each sequence has the model's own cache, and shares nothing."""

    def __init__(self, model: LanguageModel, capacity: int) -> None:
        self._model = model
        self._capacity = capacity
        self._pasts: dict[Sequence, dict[str, Any]] = {}

    def advance(self, batch: list[Sequence]) -> dict[Sequence, Tensor]:
        states = {}
        for sequence in batch:
            if not self._make_room(sequence):
                self.release(sequence)
            elif sequence in self._pasts:
                states[sequence] = self._model.row_states(sequence.tokens[-1:], self._pasts[sequence])[-1]
            else:
                self._pasts[sequence] = {}
                states[sequence] = self._model.row_states(sequence.tokens, self._pasts[sequence])[-1].clone()
        return states

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempt sequences behind this one, if that makes enough. They start over later."""
        used = sum(map(_reserved, {sequence, *self._pasts}))
        if used > self._capacity:
            behind = sorted(
                (other for other in self._pasts if other.place > sequence.place),
                key=lambda other: other.place,
            )
            if used - sum(map(_reserved, behind)) > self._capacity:
                return False
            while used > self._capacity:
                self.release(last := behind.pop())
                used -= _reserved(last)
        return True

    def release(self, sequence: Sequence) -> None:
        self._pasts.pop(sequence, None)

    def forget(self, adapter: Adapter) -> None:
        """There is nothing to drop, since each cache goes with its sequence."""


def _reserved(sequence: Sequence) -> int:
    """A request without `max_tokens` asks for the whole context, and would keep all others out."""
    longest = len(sequence.request.input_ids) + sequence.params.max_new_tokens
    return min(longest, len(sequence.tokens) + _TOKENS_RESERVED_AHEAD)
