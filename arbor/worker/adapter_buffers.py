"""LoRA adapters are copied into tensors at fixed addresses, so CUDA graphs stay valid as adapters change.

Several adapters are concatenated along the rank, and each token masks out the columns of the others. One
forward pass therefore serves them all.
"""

import math
from collections.abc import Callable, Collection
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from arbor.modeling.adapters import RANK_STEP, Adaptable, Adapter
from arbor.modeling.blocks import Indices
from arbor.modeling.model import LanguageModel
from arbor.modeling.tensors import send


class AdapterBuffer:
    def __init__(self, model: LanguageModel, layers: set[Adaptable], rank: int, mixes: bool) -> None:
        self._model, self.mixes = model, mixes
        # All held adapters, concatenated into one. Its `up` matrices are column-major, for faster matmuls.
        self.adapter = Adapter()
        for layer in layers:
            down, (*experts, outputs, _) = layer.matrix_shapes(rank)
            zeros = layer.like.new_zeros
            self.adapter.matrices[layer] = zeros(down), zeros((*experts, rank, outputs)).mT
        # Each held adapter's index, by which a token selects that adapter's columns of the LoRA matrices.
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
                own_down[..., columns, :] = down
                torch.mul(up, adapter.scale, out=own_up[..., columns])
        self.numbers = WeakKeyDictionary({adapter: number for number, adapter in enumerate(adapters)})
        owners = np.repeat(np.arange(len(adapters)), [adapter.rank for adapter in adapters])
        self._owners[: len(owners)] = send(owners, self._owners.device)

    def use_for(self, numbers: Indices | Tensor) -> None:
        """Make the model apply the adapters held here. `numbers` gives each token's adapter by index."""
        self._model.adapter = self.adapter
        if self.mixes:
            self.adapter.foreign = send(numbers, self._owners.device)[:, None] != self._owners


class AdapterBuffers:
    """Reusable LoRA matrices for passes with no adapter, one or several. They grow but never shrink."""

    def __init__(self, model: LanguageModel, before_growing: Callable[[], None]) -> None:
        self._model, self._before_growing = model, before_growing
        # Reusable LoRA matrices, keyed by (the pass uses any adapter, the pass mixes several).
        self._buffers: dict[tuple[bool, bool], AdapterBuffer] = {}

    def holding(self, adapters: Collection[Adapter]) -> AdapterBuffer:
        mixes = len(adapters) > 1
        kind = any(adapter.matrices for adapter in adapters), mixes
        buffer = self._buffers.get(kind)
        if buffer and all(adapter in buffer.numbers for adapter in adapters):
            return buffer
        layers = {layer for adapter in adapters for layer in adapter.matrices}
        rank = math.ceil(sum(adapter.rank for adapter in adapters) / RANK_STEP) * RANK_STEP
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
    """Whether an adapter is safe to batch with others. Masking would turn an infinity into NaN for them."""
    ups = [up for _, up in adapter.matrices.values()]
    return bool((nn.utils.get_total_norm(ups, torch.inf) * adapter.scale).isfinite())
