"""Advancing a batch of sequences one by one, for a model that cannot compute a tree of tokens."""

from typing import Any

import torch

from arbor.modeling.adapters import Adapter
from arbor.modeling.model import LanguageModel
from arbor.worker.sequence import Ready, Sequence


class RowRunner:
    """Gives each sequence a transformers cache of its own, so no prefix is shared."""

    def __init__(self, model: LanguageModel, capacity: int) -> None:
        self._model = model
        self._capacity = capacity
        self._pasts: dict[Sequence, dict[str, Any]] = {}

    def advance(self, batch: list[Sequence]) -> Ready | None:
        """Compute the next logits of each sequence that fits. `batch` is in the order of priority."""
        logits = {}
        for sequence in batch:
            if not self._make_room(sequence):
                self.release(sequence)
                continue
            self._model.adapter = sequence.adapter
            tokens = sequence.tokens[-1:] if sequence in self._pasts else sequence.tokens
            states = self._model.row_states(tokens, self._pasts.setdefault(sequence, {}))
            logits[sequence] = self._model.logits(states[-1:])
        return (list(logits), torch.cat(list(logits.values()))) if logits else None

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempt sequences of lower priority if that makes room for this one. They start over later."""
        used = sum(map(_reserved, {sequence, *self._pasts}))
        if used > self._capacity:
            behind = sorted(
                (other for other in self._pasts if other.precedence > sequence.precedence),
                key=lambda other: other.precedence,
            )
            if used - sum(map(_reserved, behind)) > self._capacity:
                return False
            while used > self._capacity:
                last = behind.pop()
                self.release(last)
                used -= _reserved(last)
        return True

    def release(self, sequence: Sequence) -> None:
        self._pasts.pop(sequence, None)

    def forget(self, adapter: Adapter) -> None:
        """Nothing is cached for an adapter here, since each cache is freed with its sequence."""


def _reserved(sequence: Sequence) -> int:
    return len(sequence.tokens) + sequence.tokens_to_reserve
