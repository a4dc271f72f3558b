"""The tokens of one forward pass, and their attention over the cache."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from arbor.modeling.attention import ScoreSettings
from arbor.modeling.blocks import Branch, Indices
from arbor.modeling.fast_paths import FastPaths
from arbor.modeling.tensors import send
from arbor.worker.attention import CachedAttention
from arbor.worker.sequence import SPARE_LANE

KERNEL = "the attention kernel"
# A token's id, position, KV cache index, and the indices of its sequence, adapter and recurrent state.
FIELDS = TOKEN, POSITION, SLOT, LANE, OWNER, STATE = range(6)


class SlotTable:
    """A table, [running sequences, positions], of where each token's keys and values are in the KV cache."""

    def __init__(self, capacity: int, kernels_device: torch.device | None) -> None:
        self.on_host: NDArray[Any] = np.zeros((SPARE_LANE + 1, 0), np.int32)
        # The table's copy on the GPU. It starts at full size, since CUDA graphs need a fixed address.
        self.on_device = None
        if kernels_device:
            self.on_device = torch.zeros(SPARE_LANE + 1, capacity, dtype=torch.int32, device=kernels_device)

    def set_path(self, lane: int, slots: Indices) -> None:
        self._widen_to(len(slots))
        self.on_host[lane, : len(slots)] = slots
        if self.on_device is not None:
            self.on_device[lane, : len(slots)] = send(slots, self.on_device.device)

    def extend_paths(self, lanes: Indices, positions: Indices, slots: Indices) -> None:
        self._widen_to(1 + int(positions.max(initial=0)))
        self.on_host[lanes, positions] = slots

    def _widen_to(self, length: int) -> None:
        if length > (width := self.on_host.shape[1]):
            self.on_host = np.pad(self.on_host, [(0, 0), (0, max(length + 256, 2 * width) - width)])


@dataclass(frozen=True)
class Row:
    """The tokens of one forward pass. Consecutive tokens of one sequence are a *branch*."""

    # [6, tokens]: id, position, KV cache index, and the indices of sequence, adapter and recurrent state.
    fields: Indices
    # The index of the first token of each sequence in the pass, followed by the number of tokens.
    bounds: Indices

    def branches(self, table: SlotTable) -> list[Branch]:
        lanes, ends = self.fields[[LANE, POSITION]][:, self.bounds[1:] - 1].tolist()
        counts = np.diff(self.bounds).tolist()
        return [
            Branch(table.on_host[lane, : end + 1], count)
            for lane, end, count in zip(lanes, ends, counts, strict=True)
        ]


class TableAttention:
    """Attention over the KV cache: by the Triton kernel if it passed its trial, and otherwise in torch."""

    def __init__(self, paths: FastPaths, table: SlotTable, row: Row, inputs: Tensor, bounds: Tensor | None):
        """`inputs` is `row.fields` on the device. `bounds` is 0..tokens in decoding, None in prefill."""
        self._paths, self._table, self._row, self._inputs = paths, table, row, inputs
        self._step_bounds, self._prefill_bounds = bounds, dict[int, Tensor]()
        self.positions = inputs[POSITION]

    @cached_property
    def branches(self) -> list[Branch]:
        return self._row.branches(self._table)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreSettings) -> Tensor:
        return self._paths.run(KERNEL, self._by_blocks, self._by_kernel, query, key, value, scoring)

    @cached_property
    def _blocks(self) -> CachedAttention:
        return CachedAttention(self.branches)

    def _by_blocks(self, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreSettings) -> Tensor:
        return self._blocks(query, key, value, scoring)

    def _by_kernel(self, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreSettings) -> Tensor:
        from arbor.worker import attention_kernel  # Only torch's builds for GPUs include Triton.

        assert self._table.on_device is not None
        tokens, bounds = 1, self._step_bounds
        if bounds is None:
            tokens = attention_kernel.tokens_per_tile(query, key)
            bounds = self._cut_into_tiles(tokens)
        tiles = attention_kernel.Tiles(
            self._table.on_device, self._inputs[LANE], self.positions, bounds, tokens
        )
        return attention_kernel.attend(query, key, value, scoring, tiles)

    def _cut_into_tiles(self, tokens: int) -> Tensor:
        if tokens not in self._prefill_bounds:
            bounds = self._row.bounds
            offsets = np.arange(bounds[-1]) - np.repeat(bounds[:-1], np.diff(bounds))
            starts = np.flatnonzero(offsets % tokens == 0)
            self._prefill_bounds[tokens] = send(np.append(starts, bounds[-1]), self._inputs.device)
        return self._prefill_bounds[tokens]
