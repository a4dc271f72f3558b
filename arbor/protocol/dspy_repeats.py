"""Recognising the groups that DSPy's GRPO optimizer repeats.

The optimizer sends one group for each batch id that it is offered. With too few ids it drops groups, and it
fills spare ids with repeats from this round and the last. So it is offered plenty, and repeats are dropped.
"""

from collections.abc import Mapping
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class RepeatFilter(Generic[Key, Value]):
    def __init__(self, last_round: Mapping[Key, Value] | None = None) -> None:
        self._last_round = dict(last_round or {})
        self._this_round: dict[Key, Value] = {}

    def __contains__(self, key: Key) -> bool:
        return key in self._last_round or key in self._this_round

    def remember(self, key: Key, value: Value) -> Value:
        """Return the value first stored for `key` in this batch or the last. If none, store `value`."""
        return self._last_round[key] if key in self._last_round else self._this_round.setdefault(key, value)

    def end_round(self) -> int:
        """Finish a batch of rollout groups from DSPy, and return how many of them were not repeats."""
        self._last_round, self._this_round = self._this_round, {}
        return len(self._last_round)
