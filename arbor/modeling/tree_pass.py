"""One forward pass over a tree, which the layers that mix tokens call instead of their own kernels."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor

from arbor.modeling.attention import Attention, Scoring
from arbor.modeling.recurrence import Recurrence, Scan

# Takes a mixer's number and its keys and values for the row. Gives those of every slot: [slots, heads, dim].
KeyValueStore = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]
# What the recurrent mixers hold after one token, by their numbers.
State = dict[int, Tensor]

under_way: ContextVar["TreePass | None"] = ContextVar("under_way", default=None)


class TreePass:
    """A *mixer* is one use of attention, a convolution or a recurrence. They are numbered as they come."""

    def __init__(
        self,
        attention: Attention[Any],
        store: KeyValueStore = lambda _, key, value: (key, value),
        states: Mapping[int, State] | None = None,
        wanted: Collection[int] = (),
    ) -> None:
        """A branch may go on from an earlier pass, with its keys in `store` and its `states` by slot."""
        self.attention = attention
        self._store, self._states = store, states or {}
        self._wanted: dict[int, State] = {slot: {} for slot in wanted}
        self._recurrence: Recurrence | None = None
        self._mixer = 0

    @contextmanager
    def running(self, first_mixer: int = 0) -> Iterator[None]:
        token, self._mixer = under_way.set(self), first_mixer
        try:
            yield
        finally:
            under_way.reset(token)

    def from_here(self) -> Callable[[], Any]:
        """For running a layer again, as gradient checkpointing does."""
        return partial(self.running, self._mixer)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        mixer, self._mixer = self._mixer, self._mixer + 1
        return self.attention(query, *self._store(mixer, key.to(value.dtype), value), scoring)

    def scan(self, scan: Scan, *inputs: Tensor) -> Tensor:
        """As in transformers, inputs and outputs are [1, tokens, ...]."""
        mixer, self._mixer = self._mixer, self._mixer + 1
        if not self._recurrence:
            size, device = inputs[0].shape[1], inputs[0].device
            self._recurrence = Recurrence(self.attention.branches, self._wanted, size, device)
        before = {slot: state[mixer] for slot, state in self._states.items()}
        output, after = self._recurrence(scan, [each.squeeze(0) for each in inputs], before)
        for slot, state in self._wanted.items():
            state[mixer] = after[slot]
        return output[None]

    def take_states(self) -> dict[int, State]:
        """Those after the `wanted` slots. They are empty if the model has no recurrent layers."""
        # Checkpointing holds this pass, which must not hold the graph in turn.
        states, self._wanted = self._wanted, {}
        return states
