"""Fixed buffers that adapters are copied into, so that a CUDA graph outlives their versions.

Several adapters lie side by side along the rank, and each token's product leaves out the others' columns.
One pass therefore serves them all.
"""

import math
from collections.abc import Callable, Collection
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from arbor.modeling.adapters import Adapter, matrix_shapes
from arbor.modeling.blocks import Indices
from arbor.modeling.model import LanguageModel
from arbor.modeling.tensors import send

# A buffer's rank is rounded up to a multiple of this, which a GPU's fast matrix products need.
_RANK_STEP = 8


class AdapterBuffer:
    def __init__(self, model: LanguageModel, layers: set[nn.Module], rank: int, mixes: bool) -> None:
        self._model, self.mixes = model, mixes
        # The buffer, as one wide adapter. Its `up` matrices are column-major, which multiplies faster.
        self.adapter = Adapter()
        for layer in layers:
            (down, up), weight = matrix_shapes(layer, rank), layer.get_parameter("weight")
            self.adapter.matrices[layer] = weight.new_zeros(down), weight.new_zeros(up[::-1]).T
        # The number of each adapter in the buffer. `_owners` has that number for each column of the rank.
        self.numbers: WeakKeyDictionary[Adapter, int] = WeakKeyDictionary()
        self._owners = torch.zeros(rank, dtype=torch.int64, device=model.device)

    def fill(self, adapters: Collection[Adapter]) -> None:
        targets = [matrix for pair in self.adapter.matrices.values() for matrix in pair]
        if targets:
            torch._foreach_zero_(targets)
        first = 0
        for adapter in adapters:
            columns = slice(first, first + adapter.rank)
            first = columns.stop
            for layer, (down, up) in adapter.matrices.items():
                own_down, own_up = self.adapter.matrices[layer]
                own_down[columns] = down
                torch.mul(up, adapter.scale, out=own_up[:, columns])
        self.numbers = WeakKeyDictionary({adapter: number for number, adapter in enumerate(adapters)})
        owners = np.repeat(np.arange(len(adapters)), [adapter.rank for adapter in adapters])
        self._owners[: len(owners)] = send(owners, self._owners.device)

    def use_for(self, numbers: Indices | Tensor) -> None:
        """Make the model apply this buffer. `numbers` says which of its adapters each token takes."""
        self._model.adapter = self.adapter
        if self.mixes:
            self.adapter.foreign = send(numbers, self._owners.device)[:, None] != self._owners


class AdapterBuffers:
    """Keeps a buffer for the base model, one for a single adapter and one for several. None shrinks."""

    def __init__(self, model: LanguageModel, before_growing: Callable[[], None]) -> None:
        self._model, self._before_growing = model, before_growing
        # The buffers, keyed by whether they have any matrices and whether they hold several adapters.
        self._buffers: dict[tuple[bool, bool], AdapterBuffer] = {}

    def holding(self, adapters: Collection[Adapter]) -> AdapterBuffer:
        mixes = len(adapters) > 1
        kind = any(adapter.matrices for adapter in adapters), mixes
        buffer = self._buffers.get(kind)
        if buffer and all(adapter in buffer.numbers for adapter in adapters):
            return buffer
        layers = {layer for adapter in adapters for layer in adapter.matrices}
        rank = math.ceil(sum(adapter.rank for adapter in adapters) / _RANK_STEP) * _RANK_STEP
        if buffer and not (layers <= buffer.adapter.matrices.keys() and rank <= buffer.adapter.rank):
            self._before_growing()
            layers.update(buffer.adapter.matrices)
            rank = max(rank, buffer.adapter.rank)
            buffer = None
        if not buffer:
            buffer = self._buffers[kind] = AdapterBuffer(self._model, layers, rank, mixes)
        buffer.fill(adapters)
        return buffer


def is_finite(adapter: Adapter) -> bool:
    """Whether an adapter may share a buffer. An infinity would spoil the others, as 0 * inf is NaN."""
    ups = [up for _, up in adapter.matrices.values()]
    return bool((nn.utils.get_total_norm(ups, torch.inf) * adapter.scale).isfinite())
