"""Runs a batch of sequences in one forward pass, over a KV cache in which they share common prefixes."""

from itertools import chain
from weakref import WeakKeyDictionary

import numpy as np

from arbor.config.basics import CACHE_TOKENS_PER_STATE
from arbor.modeling.adapters import Adapter
from arbor.modeling.blocks import Indices
from arbor.modeling.model import LanguageModel
from arbor.modeling.recurrence import Handover
from arbor.modeling.tensors import send
from arbor.worker.adapter_buffers import AdapterBuffer, AdapterBuffers
from arbor.worker.forward_passes import ForwardPasses
from arbor.worker.prefill import Prefill
from arbor.worker.prefix_cache import CacheNode, PrefixCache
from arbor.worker.recurrent_states import RecurrentStates
from arbor.worker.row import FIELDS, LANE, OWNER, POSITION, SLOT, STATE, TOKEN, Row
from arbor.worker.sequence import MAX_BATCH, Ready, Sequence

# The most prompt tokens in one forward pass. The limit bounds activations, and lets decoding go on.
TOKENS_PER_PASS = 2048
_LEAST_STATES = 16


class TreeRunner:
    """Runs sequences over a prefix cache. Prompts are cached as they are read, completions when they end."""

    def __init__(self, model: LanguageModel, capacity: int, tokens_per_pass: int = TOKENS_PER_PASS) -> None:
        self._model, self._capacity, self._tokens_per_pass = model, capacity, tokens_per_pass
        states = max(capacity // CACHE_TOKENS_PER_STATE, _LEAST_STATES)
        self._states = RecurrentStates(states, capacity)
        # Each running sequence needs a recurrent state, and a quarter of the states are kept for the cache.
        self._most_running = 3 * states // 4 if model.recurrent else MAX_BATCH
        self._cache = PrefixCache(capacity, self._states.drop)
        self._passes = ForwardPasses(model, capacity, self._states)
        self._adapters = AdapterBuffers(model, before_growing=self._passes.drop_graphs)
        self._table = self._passes.table
        # Each adapter has its own prefix tree, so that no adapter reads keys and values of another.
        self._roots: WeakKeyDictionary[Adapter, CacheNode] = WeakKeyDictionary()
        # For each running sequence, the deepest node of the prefix cache that it holds.
        self._held: dict[Sequence, CacheNode] = {}
        # The sequences whose prompts are fully read, as an ordered set.
        self._decoding: dict[Sequence, None] = {}
        # The first sequence that did not fit in the KV cache. It is retried once another arrives or leaves.
        self._blocked: Sequence | None = None
        # For each running sequence, how many of its tokens have been computed.
        self._lengths = np.zeros(MAX_BATCH, np.int64)

    def advance(self, batch: list[Sequence]) -> Ready | None:
        """Make one forward pass, which reads prompts and decodes. `batch` is in the order of priority."""
        while self._cache.available < len(self._decoding):
            self.release(self._last_running())
        prefill = self._read_prompts(batch) if len(self._decoding) < len(batch) else None
        prompts, ending = (prefill.branches, prefill.ready) if prefill else ({}, {})
        decoding = list(self._decoding)
        next_tokens = self._next_tokens(decoding)
        row, adapters = self._row([*prompts, *decoding], [*prompts.values(), next_tokens])

        # The index in the pass of the last token of each sequence that can now draw its next token.
        places = np.arange(row.bounds[-1] - len(decoding), row.bounds[-1])
        if prefill:
            places = np.concatenate([np.array([*ending.values()], np.int64), places])
            hidden = self._passes.prefill(row, adapters, self._handover(prefill, next_tokens))
            hidden = hidden.index_select(0, send(places, hidden.device))
            self._decoding.update(dict.fromkeys(ending))
        else:
            hidden = self._passes.step(row, adapters)[: len(decoding)]
        if not len(places):
            return None
        adapters.use_for(row.fields[OWNER, places])
        return [*ending, *decoding], self._model.logits(hidden)

    def release(self, sequence: Sequence) -> None:
        self._blocked = None
        if not (node := self._held.pop(sequence, None)):
            return
        self._decoding.pop(sequence, None)
        lane, length = sequence.lane, self._lengths[sequence.lane]
        if length > node.depth:
            completion = np.array(sequence.tokens[node.depth : length])
            node = self._cache.extend(node, completion, self._table.on_host[lane, node.depth : length])
        if self._model.recurrent and length:
            self._states.take_from_lane(lane, int(node.path()[length - 1]))
        self._cache.release(node)

    def forget(self, adapter: Adapter) -> None:
        if root := self._roots.pop(adapter, None):
            self._cache.forget(root)

    def _read_prompts(self, batch: list[Sequence]) -> Prefill | None:
        waiting = (sequence for sequence in batch if sequence not in self._decoding)
        if (first := next(waiting)) is self._blocked:
            return None
        device = self._model.device.type
        states = self._states if self._model.recurrent else None
        prefill = Prefill(self._tokens_per_pass, self._capacity, states, device)
        for sequence in chain([first], waiting):
            if not (prefill.room and self._read_prompt(sequence, prefill)):
                break
        return prefill if prefill.branches else None

    def _read_prompt(self, sequence: Sequence, prefill: Prefill) -> bool:
        """Add a prompt's next uncached tokens to the pass. Returns False if the KV cache has no room."""
        self.release(sequence)
        tokens, root = np.array(sequence.tokens), self._roots.setdefault(sequence.adapter, CacheNode())
        node = self._held[sequence] = self._cache.follow(root, tokens)
        cached = node.depth
        self._lengths[sequence.lane] = 0
        if not self._make_room(sequence, len(tokens) - cached + sequence.tokens_to_reserve):
            self.release(sequence)
            self._blocked = sequence
            return False
        start = prefill.usable(node.path(), len(tokens))
        end = self._lengths[sequence.lane] = min(len(tokens), start + prefill.room)
        if end > cached:
            slots = self._cache.allocate(end - cached)
            node = self._held[sequence] = self._cache.extend(node, tokens[cached:end], slots)
        path = node.path()[:end]
        self._table.set_path(sequence.lane, path)
        prefill.add(sequence, tokens, path, start, cached)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = start
        return True

    def _make_room(self, sequence: Sequence, slots: int) -> bool:
        """Preempt sequences of lower priority until this one fits. Returns False if that is not enough."""
        while self._cache.available < slots + len(self._decoding) or len(self._held) > self._most_running:
            if (last := self._last_running()) is sequence:
                return False
            self.release(last)
        return True

    def _last_running(self) -> Sequence:
        return max(self._held, key=lambda sequence: sequence.precedence)

    def _next_tokens(self, decoding: list[Sequence]) -> Indices:
        """Give each sequence's newest token a KV cache entry. Returns the model's inputs for them."""
        fields = np.zeros((len(FIELDS), len(decoding)), np.int64)
        fields[TOKEN] = [sequence.tokens[-1] for sequence in decoding]
        fields[LANE] = [sequence.lane for sequence in decoding]
        lanes = fields[LANE]
        fields[POSITION], fields[STATE] = self._lengths[lanes], self._states.of_lane[lanes]
        fields[SLOT] = self._cache.allocate(len(decoding))
        self._table.extend_paths(lanes, fields[POSITION], fields[SLOT])
        self._lengths[lanes] += 1
        return fields

    def _row(self, sequences: list[Sequence], parts: list[Indices]) -> tuple[Row, AdapterBuffer]:
        """Join a pass's inputs. `parts` has an array for each prompt, then one for all decoding tokens."""
        counts = [part.shape[1] for part in parts[:-1]] + [1] * parts[-1].shape[1]
        row = Row(np.concatenate(parts, axis=1), np.cumsum([0, *counts]))
        adapters = self._adapters.holding({sequence.adapter: None for sequence in sequences})
        if adapters.mixes:
            row.fields[OWNER] = np.repeat([adapters.numbers[each.adapter] for each in sequences], counts)
        return row, adapters

    def _handover(self, prefill: Prefill, next_tokens: Indices) -> Handover | None:
        if not self._model.recurrent:
            return None
        parents = self._table.on_host[next_tokens[LANE], next_tokens[POSITION] - 1].tolist()
        places, slots = next_tokens[[STATE, SLOT]].tolist()
        resumed = prefill.resumed | dict(zip(parents, places, strict=True))
        wanted = prefill.wanted_states(self._states) | dict(zip(places, slots, strict=True))
        return self._states.handover(resumed, wanted, self._model.device)
