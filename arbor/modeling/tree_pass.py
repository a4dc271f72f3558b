"""The state of a forward pass over a prefix tree of sequences, which the model's patched layers consult."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from arbor.modeling.attention import ScoreSettings
from arbor.modeling.blocks import Branch, Indices
from arbor.modeling.fast_paths import FastPaths
from arbor.modeling.recurrence import Convolution, Recurrence, Scan, TreeRecurrence

# Takes a layer's number and this pass's keys and values. Returns them with those of earlier passes.
KeyValueStore = Callable[[int, Tensor, Tensor], tuple[Tensor, Tensor]]

current_pass: ContextVar["TreePass | None"] = ContextVar("current_pass", default=None)


class RowAttention(Protocol):
    @property
    def branches(self) -> list[Branch]: ...

    @property
    def positions(self) -> Indices | Tensor: ...

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreSettings) -> Tensor: ...


class TreePass:
    """Routes a pass's *mixers* (attention, convolutions, recurrences), numbering them as they are called."""

    # Which optimised kernels the model may use. `Network.tree_states` sets it before the pass begins.
    fast_paths: FastPaths

    def __init__(
        self,
        attention: RowAttention,
        store: KeyValueStore = lambda _, key, value: (key, value),
        recurrence: Recurrence | None = None,
    ) -> None:
        """`store` adds earlier forward passes' keys and values, and `recurrence` their recurrent states."""
        self.attention = attention
        self._store, self._recurrence = store, recurrence or TreeRecurrence(attention.branches)
        self._mixer = 0

    @contextmanager
    def running(self, first_mixer: int = 0) -> Iterator[None]:
        self._mixer = first_mixer
        token = current_pass.set(self)
        try:
            yield
        finally:
            current_pass.reset(token)

    def resumption(self) -> Callable[[], Any]:
        """A context that rewinds the layer counter to here, so gradient checkpointing can rerun a layer."""
        return partial(self.running, self._mixer)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreSettings) -> Tensor:
        keys, values = self._store(self._next_mixer(), key.to(value.dtype), value)
        return self.attention(query.to(value.dtype), keys, values, scoring)

    def scan(self, scan: Scan, *inputs: Tensor) -> Tensor:
        """Run a recurrent kernel over the prefix tree. Inputs and outputs are [1, tokens, ...]."""
        return self._recurrence.scan(self._next_mixer(), scan, [each.squeeze(0) for each in inputs])[None]

    def convolve(self, convolution: Convolution, reach: int, input: Tensor) -> Tensor:
        """Convolve [1, tokens, channels]. Each token sees the `reach` before it in its own sequence."""
        return self._recurrence.convolve(self._next_mixer(), convolution, reach, input.squeeze(0))[None]

    def _next_mixer(self) -> int:
        self._mixer += 1
        return self._mixer - 1
