"""A pool of fixed size for a hybrid model's recurrent states: one for each running sequence, and a cache."""

from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from arbor.modeling.blocks import Indices
from arbor.modeling.recurrence import Convolution, Handover, Scan
from arbor.modeling.stretches import Stretches
from arbor.modeling.tensors import send
from arbor.worker.sequence import SPARE_LANE


class RecurrentStates:
    """A pool of recurrent states. A cached one is found by the KV cache index of the token before it."""

    def __init__(self, count: int, slots: int) -> None:
        # The index of an extra, scratch state, used by padding and by sequences that have none of their own.
        self._spare = count
        self.of_lane, self.of_slot = np.full(SPARE_LANE + 1, self._spare), np.full(slots, -1)
        # The KV cache indices of the tokens that have a saved recurrent state, in the order of eviction.
        self._cached: OrderedDict[int, None] = OrderedDict()
        self._free = list(reversed(range(count)))
        self._pools: dict[int, Tensor] = {}

    def give_to_lane(self, lane: int) -> int:
        self.of_lane[lane] = place = self._allocate()
        return place

    def take_from_lane(self, lane: int, slot: int) -> None:
        """Move sequence `lane`'s state to the cache, under its last token `slot`, for its next turn."""
        place, self.of_lane[lane] = self.of_lane[lane], self._spare
        self._drop(slot)
        self._cache(slot, place, likely=True)

    def resume(self, slot: int) -> int:
        self._cached.move_to_end(slot)
        return int(self.of_slot[slot])

    def reserve(self, slot: int, likely: bool) -> int | None:
        """A pool index for the state after token `slot`, or None. Evicts only if reuse is `likely`."""
        if slot in self._cached or not (self._free or (likely and self._cached)):
            return None
        place = self._allocate()
        self._cache(slot, place, likely)
        return place

    def drop(self, slots: Indices) -> None:
        for slot in slots[self.of_slot[slots] >= 0].tolist():
            self._drop(slot)

    def handover(self, resumed: dict[int, int], wanted: dict[int, int], device: torch.device) -> Handover:
        """How a pass reads `resumed`, {KV cache index: state index}, and writes `wanted`, the reverse."""
        sources, targets = (send([*each], device, torch.int64) for each in (resumed.values(), wanted))
        return Handover(
            list(resumed),
            lambda mixer: self.read(mixer, sources),
            list(wanted.values()),
            lambda mixer, states: self.write(mixer, targets, states),
        )

    def read(self, mixer: int, places: Tensor) -> Tensor:
        return self._pools[mixer].index_select(0, places)

    def write(self, mixer: int, places: Tensor, states: Tensor) -> None:
        if mixer not in self._pools:
            self._pools[mixer] = states.new_empty(self._spare + 1, *states.shape[1:])
            self._pools[mixer][self._spare] = 0
        self._pools[mixer].index_copy_(0, places, states.to(self._pools[mixer].dtype))

    def _allocate(self) -> int:
        if not self._free:
            self._drop(next(iter(self._cached)))
        return self._free.pop()

    def _cache(self, slot: int, place: int, likely: bool) -> None:
        self.of_slot[slot] = place
        self._cached[slot] = None
        self._cached.move_to_end(slot, last=likely)

    def _drop(self, slot: int) -> None:
        if slot in self._cached:
            del self._cached[slot]
            self._free.append(int(self.of_slot[slot]))
            self.of_slot[slot] = -1


@dataclass(frozen=True)
class StepRecurrence:
    """Runs recurrent layers in a decoding step, where each token advances its own sequence's state."""

    states: RecurrentStates
    places: Tensor

    def scan(self, mixer: int, scan: Scan, inputs: list[Tensor]) -> Tensor:
        generation = Stretches(np.ones(len(self.places), np.int64), self.places.device)
        output, after = scan(generation, self.states.read(mixer, self.places), *inputs)
        self.states.write(mixer, self.places, after)
        return output

    def convolve(self, mixer: int, convolution: Convolution, reach: int, input: Tensor) -> Tensor:
        rows = torch.cat([self.states.read(mixer, self.places), input[:, None]], dim=1)
        self.states.write(mixer, self.places, rows[:, 1:])
        return convolution(rows)[:, 0]
