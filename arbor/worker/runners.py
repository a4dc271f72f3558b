"""What advances a batch of sequences, and how that is done for a model that takes no trees."""

from typing import Any, Protocol

from torch import Tensor

from arbor.modeling.adapters import Adapter
from arbor.modeling.model import LanguageModel
from arbor.worker.sequence import Sequence

_TOKENS_RESERVED_AHEAD = 256


class Runner(Protocol):
    def advance(self, batch: list[Sequence]) -> dict[Sequence, Tensor]:
        """Work on sequences of one adapter, given in the order of their places.

        Returns the last hidden state of those that are ready for their next token.
        """

    def release(self, sequence: Sequence) -> None: ...

    def forget(self, adapter: Adapter) -> None:
        """Drop what was computed with this adapter."""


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
