"""Collects the prompt tokens for the next forward pass, in which a shared prefix is computed only once."""

import numpy as np

from arbor.modeling.blocks import Indices
from arbor.worker.recurrent_states import RecurrentStates
from arbor.worker.row import FIELDS, LANE, POSITION, SLOT, TOKEN
from arbor.worker.sequence import Sequence

# Within a prompt, a recurrent state is cached only once in this many tokens. States are large, and on a GPU
# each one costs a kernel call in every layer.
_STATE_EVERY = {"cuda": 1024, "cpu": 128, "mps": 128}


class Prefill:
    def __init__(self, budget: int, capacity: int, states: RecurrentStates | None, device: str) -> None:
        """`budget` is the most tokens to compute in the pass, and `capacity` the cache's number of slots."""
        self.room = budget
        self._states, self._state_every = states, _STATE_EVERY[device]
        # For each sequence, its tokens in this pass: [fields, tokens] of ids, positions, cache indices, etc.
        self.branches: dict[Sequence, Indices] = {}
        # The sequences whose prompt ends in this pass, each with the index of its last token in the pass.
        self.ready: dict[Sequence, int] = {}
        self.tokens = 0
        # For each KV cache entry, 1 plus the index of its token in this pass, or 0 if the pass lacks it.
        self._places = np.zeros(capacity, np.int32)
        # Recurrent states to start from: the preceding token's KV cache index -> the state's index.
        self.resumed: dict[int, int] = {}
        # Recurrent states to save: the state's index in its pool -> the preceding token's KV cache index.
        self._wanted: dict[int, int] = {}
        # KV cache indices of tokens after which to save the recurrent state -> whether its reuse is likely.
        self._marks: dict[int, bool] = {}

    def usable(self, cached: Indices, length: int) -> int:
        """How many cached tokens a prompt can skip. A recurrent model resumes only at a saved state."""
        computed = self._places[cached] > 0
        usable = computed | (self._states.of_slot[cached] >= 0 if self._states else True)
        # The cache holds no hidden states, so a prompt's last token must be computed in this pass.
        usable[length - 1 :] = computed[length - 1 :]
        return 1 + int(np.flatnonzero(usable).max(initial=-1))

    def add(self, sequence: Sequence, tokens: Indices, path: Indices, start: int, cached: int) -> None:
        """Add a prompt's tokens from `start` on to the pass. `path` has their indices in the KV cache."""
        if self._states:
            self._plan_states(self._states, sequence, path, start, cached)
        if count := len(path) - start:
            fields = self.branches[sequence] = np.zeros((len(FIELDS), count), np.int64)
            fields[TOKEN], fields[POSITION] = tokens[start : len(path)], np.arange(start, len(path))
            fields[SLOT], fields[LANE] = path[start:], sequence.lane
            self._places[path[start:]] = 1 + self.tokens + np.arange(count)
            self.tokens += count
            self.room -= count
        if len(path) == len(tokens):
            self.ready[sequence] = self._places[path[-1]] - 1

    def wanted_states(self, states: RecurrentStates) -> dict[int, int]:
        """Reserve room for recurrent states to save. Returns {state's index: token's KV cache index}."""
        for slot, likely in sorted(self._marks.items(), key=lambda mark: not mark[1]):
            if (place := states.reserve(slot, likely)) is not None:
                self._wanted[place] = slot
        return self._wanted

    def _plan_states(
        self, states: RecurrentStates, sequence: Sequence, path: Indices, start: int, cached: int
    ) -> None:
        prompt, parent = len(sequence.request.input_ids), int(path[start - 1])
        if start and not self._places[parent]:
            self.resumed[parent] = states.resume(parent)
        elif 0 < start < prompt:
            self._marks[parent] = True
        # Save the recurrent state where this prompt's cached prefix ends, since other prompts often branch
        # there, and before its last token, where an equal prompt resumes.
        likely = {cached, prompt - 1}
        for depth in {*likely, *range(0, len(path) + 1, self._state_every)}:
            if start < depth <= min(len(path), prompt - 1):
                self._marks[int(path[depth - 1])] = depth in likely
        self._wanted[states.give_to_lane(sequence.lane)] = int(path[-1])
