"""Fixed buffers that adapters are copied into, so that a CUDA graph outlives their versions.

Several adapters lie side by side along the rank, and each token's product leaves out the others' columns.
One pass therefore serves them all.
"""

from collections.abc import Collection
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from arbor.modeling.adapters import Adapter, matrix_shapes
from arbor.modeling.blocks import Indices
from arbor.modeling.model import LanguageModel
from arbor.modeling.tensors import send

# A GPU's fast products need a multiple of this.
_LEAST_RANK = 8
_MOST_SLOTS = 8


class AdapterSlot:
    def __init__(self, model: LanguageModel, layers: frozenset[nn.Module], rank: int, mixes: bool) -> None:
        # What the model computes with. Its `up` matrices are in the layout whose product is the fastest.
        self.adapter = Adapter()
        for layer in layers:
            (down, up), weight = matrix_shapes(layer, rank), layer.get_parameter("weight")
            self.adapter.matrices[layer] = weight.new_zeros(down), weight.new_zeros(up[::-1]).T
        # The adapters that it holds, and for each column of the rank the number of its own.
        self.numbers: WeakKeyDictionary[Adapter, int] = WeakKeyDictionary()
        self._owners = torch.zeros(rank, dtype=torch.int64, device=model.device)
        self._model, self.mixes = model, mixes

    def fill(self, adapters: Collection[Adapter]) -> None:
        targets, first = [matrix for pair in self.adapter.matrices.values() for matrix in pair], 0
        if targets:
            torch._foreach_zero_(targets)
        for adapter in adapters:
            columns = slice(first, first := first + adapter.rank)
            for layer, (down, up) in adapter.matrices.items():
                own_down, own_up = self.adapter.matrices[layer]
                own_down[columns] = down
                torch.mul(up, adapter.scale, out=own_up[:, columns])
        self.numbers = WeakKeyDictionary({adapter: number for number, adapter in enumerate(adapters)})
        owners = np.repeat(np.arange(len(adapters)), [adapter.rank for adapter in adapters])
        self._owners[: len(owners)] = send(owners, self._owners.device)

    def use_for(self, numbers: Indices | Tensor) -> None:
        """Set the model to compute these adapters, for tokens that belong to those of these numbers."""
        self._model.adapter = self.adapter
        if self.mixes:
            self.adapter.foreign = send(numbers, self._owners.device)[:, None] != self._owners


class AdapterSlots:
    def __init__(self, model: LanguageModel) -> None:
        self._slot_for = lru_cache(_MOST_SLOTS)(lambda *layout: AdapterSlot(model, *layout))
        self._latest: AdapterSlot | None = None

    def holding(self, adapters: Collection[Adapter]) -> AdapterSlot:
        if self._latest is None or set(self._latest.numbers) != set(adapters):
            layers = frozenset(layer for adapter in adapters for layer in adapter.matrices)
            rank = max(_LEAST_RANK, 1 << (sum(adapter.rank for adapter in adapters) - 1).bit_length())
            self._latest = self._slot_for(layers, rank, len(adapters) > 1)
            if not set(self._latest.numbers) >= set(adapters):
                self._latest.fill(adapters)
        return self._latest


def is_finite(adapter: Adapter) -> bool:
    """One that is not would spoil the others in its slot, since 0 times infinity is not 0."""
    ups = [up for _, up in adapter.matrices.values()]
    return bool((nn.utils.get_total_norm(ups, torch.inf) * adapter.scale).isfinite())
