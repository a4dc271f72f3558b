"""Advancing a batch of sequences as one tree over a shared cache."""

from array import array
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from arbor.config.basics import CACHE_TOKENS_PER_STATE
from arbor.modeling.adapters import Adapter
from arbor.modeling.blocks import Branch
from arbor.modeling.model import LanguageModel
from arbor.modeling.tensors import padded
from arbor.modeling.tree_pass import State, TreePass
from arbor.worker.attention import CachedAttention
from arbor.worker.prefix_cache import Node, PrefixCache
from arbor.worker.sequence import Sequence

# Longer prompts are read over several passes, which bounds activations and lets decoding go on.
TOKENS_PER_PASS = 2048
# A recurrent state is large, so within a prompt only one in so many is kept.
_STATE_EVERY = 128
_LEAST_STATES = 16


@dataclass
class _Cursor:
    """How far into its trie a sequence has come."""

    node: Node
    slots: "array[int]" = field(default_factory=lambda: array("q"))
    state: State = field(default_factory=dict)


@dataclass
class _Row:
    """What the next forward pass computes."""

    fresh: dict[Sequence, list[Node]] = field(default_factory=dict)
    nodes: set[Node] = field(default_factory=set)
    # The recurrent states that it goes on from, by slot.
    states: dict[int, State] = field(default_factory=dict)
    # Nodes whose states to cache, and whether another prompt is likely to go on from just there.
    marks: dict[Node, bool] = field(default_factory=dict)


class TreeRunner:
    """Prefill and decoding are the same here: each sequence walks down the trie and adds what is missing."""

    def __init__(self, model: LanguageModel, capacity: int) -> None:
        self._model = model
        self._capacity = capacity
        self._most_states = max(capacity // CACHE_TOKENS_PER_STATE, _LEAST_STATES)
        self._cache = PrefixCache(capacity)
        # Each adapter has a trie of its own, so none can see another's state.
        self._roots: WeakKeyDictionary[Adapter, Node] = WeakKeyDictionary()
        self._cursors: dict[Sequence, _Cursor] = {}
        self._mixers: dict[int, tuple[Tensor, Tensor]] = {}

    def advance(self, batch: list[Sequence]) -> dict[Sequence, Tensor]:
        row, moved = _Row(), dict[Sequence, _Cursor]()
        for sequence in batch:
            if not self._add(sequence, row):
                self.release(sequence)
                break
            moved[sequence] = self._cursors[sequence]
        if not row.fresh:
            return {}
        hidden = self._compute(row, [cursor for cursor in moved.values() if cursor.node in row.nodes])
        return {each: hidden[at.node] for each, at in moved.items() if len(at.slots) == len(each.tokens)}

    def release(self, sequence: Sequence) -> None:
        if cursor := self._cursors.pop(sequence, None):
            self._keep_state(cursor.node, cursor.state, likely=True)  # For the conversation's next turn.
            self._cache.release(cursor.node)

    def forget(self, adapter: Adapter) -> None:
        if root := self._roots.pop(adapter, None):
            self._cache.forget(root)

    def _add(self, sequence: Sequence, row: _Row) -> bool:
        """Returns whether there is room for it."""
        if sequence not in self._cursors:
            self._cursors[sequence] = _Cursor(self._roots.setdefault(sequence.adapter, Node()))
        cursor = self._cursors[sequence]
        known = self._follow_cache(sequence, row)
        missing = sequence.tokens[len(cursor.slots) :]
        if not self._make_room(sequence, len(missing)):
            return False
        if cursor.state:
            row.states[cursor.node.slot] = cursor.state
        for token in missing if len(missing) == 1 else missing[: max(0, TOKENS_PER_PASS - len(row.nodes))]:
            row.nodes.add(node := self._step(cursor, token))
            row.fresh.setdefault(sequence, []).append(node)
            depth, prompt = len(cursor.slots), len(sequence.request.input_ids)
            # Where it leaves what is cached, others may too. An equal prompt goes on from its last but one.
            likely = depth in (known, prompt - 1)
            if self._model.recurrent and depth < prompt and (likely or depth % _STATE_EVERY == 0):
                row.marks[node] = likely
        return True

    def _follow_cache(self, sequence: Sequence, row: _Row) -> int:
        """Move to the last node that it can go on from. Returns how many of its tokens the trie has."""
        cursor = self._cursors[sequence]
        node, start = cursor.node, len(cursor.slots)
        known = usable = start
        for token in sequence.tokens[start:]:
            if token not in node.children:
                break
            node, known = node.children[token], known + 1
            cached = node in self._cache.states or not self._model.recurrent
            # The cache holds no hidden states, so the last token is always computed.
            if node in row.nodes or (cached and known < len(sequence.tokens)):
                usable = known
        for token in sequence.tokens[start:usable]:
            self._step(cursor, token)
        if usable > start and cursor.node in self._cache.states:
            cursor.state = self._cache.states[cursor.node]
            self._cache.states.move_to_end(cursor.node)
        if self._model.recurrent and cursor.node in row.nodes and usable < len(sequence.request.input_ids):
            row.marks[cursor.node] = True
        if not start and not sequence.logprobs:
            sequence.cached_tokens = usable
        return known

    def _step(self, cursor: _Cursor, token: int) -> Node:
        cursor.node, cursor.state = self._cache.take(cursor.node, token), {}
        cursor.slots.append(cursor.node.slot)
        return cursor.node

    def _make_room(self, sequence: Sequence, slots: int) -> bool:
        """Preempt those behind it as needed. They start over later, and the first always advances."""
        # Each running sequence has a recurrent state, and the rest of those are for the cache.
        most = 3 * self._most_states // 4 if self._model.recurrent else len(self._cursors)
        while self._cache.available < slots or len(self._cursors) > most:
            last = max(self._cursors, key=lambda other: other.place)
            if last is sequence:
                return False
            self.release(last)
        return True

    def _keep_state(self, node: Node, state: State, likely: bool) -> None:
        states = self._cache.states
        if state and node not in states and (likely or len(states) + len(self._cursors) < self._most_states):
            # Each tensor is a view of a whole batch's.
            states[node] = {mixer: tensor.clone() for mixer, tensor in state.items()}
            states.move_to_end(node, last=likely)
        while states and len(states) + len(self._cursors) > self._most_states:
            states.popitem(last=False)

    def _compute(self, row: _Row, cursors: list[_Cursor]) -> dict[Node, Tensor]:
        """Gives the hidden state of each fresh node."""
        order = sorted(row.fresh, key=lambda sequence: sequence.tokens)
        nodes = [node for sequence in order for node in row.fresh[sequence]]
        padding = padded(len(nodes), self._model.device) - len(nodes)
        nodes += nodes[-1:] * padding
        slots = torch.tensor([node.slot for node in nodes], device=self._model.device)

        def store(mixer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            if mixer not in self._mixers:
                keys, values = (like.new_empty(self._capacity, *like.shape[1:]) for like in (key, value))
                self._mixers[mixer] = keys, values
            keys, values = self._mixers[mixer]
            return keys.index_copy_(0, slots, key), values.index_copy_(0, slots, value)

        attention = CachedAttention(
            [Branch(np.array(self._cursors[each].slots), len(row.fresh[each])) for each in order]
        )
        attention.positions = np.pad(attention.positions, (0, padding), "edge")
        wanted = [node.slot for node in (*row.marks, *(cursor.node for cursor in cursors))]
        tree = TreePass(attention, store, row.states, wanted)
        hidden = self._model.tree_states([node.token for node in nodes], tree)
        states = tree.take_states()
        for cursor in cursors:
            cursor.state = states[cursor.node.slot]
        for node, likely in sorted(row.marks.items(), key=lambda mark: not mark[1]):
            self._keep_state(node, states[node.slot], likely)
        return dict(zip(nodes, hidden, strict=True))
