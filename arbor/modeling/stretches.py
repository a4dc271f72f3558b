"""Lays out *stretches*, a tree's runs of tokens without a fork, in the forms that recurrent kernels take."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from arbor.modeling.blocks import Indices
from arbor.modeling.tensors import padded_size, send

# The chunk size, in tokens, of the kernels in flash-linear-attention (fla).
_FLA_CHUNK = 64


@dataclass(frozen=True)
class _Stacks:
    """Sequences whose lengths differ less than twofold are padded into one *stack*, for one kernel call."""

    # For each stack of padded sequences, which sequences it holds, and its tokens including padding.
    members: list[Tensor]
    sizes: list[int]
    # `rows` gathers tokens into padded batches. The next two restore the order of outputs and final states.
    rows: Tensor
    token_places: Tensor
    stretch_places: Tensor


class Stretches:
    """Runs of tokens, stored end to end, that one call of a recurrent kernel computes independently."""

    def __init__(self, lengths: Indices, device: torch.device) -> None:
        self.lengths, self._device = lengths, device
        self._bounds = np.cumsum([0, *lengths])

    @cached_property
    def for_fla(self) -> dict[str, Tensor]:
        """Sequence bounds for flash-linear-attention's kernels, computed here to avoid a device sync."""
        chunks = (self.lengths + _FLA_CHUNK - 1) // _FLA_CHUNK
        listed = [(stretch, chunk) for stretch, count in enumerate(chunks) for chunk in range(count)]
        return {
            "cu_seqlens": send(self._bounds, self._device),
            "cu_seqlens_cpu": torch.from_numpy(self._bounds),
            "chunk_indices": send(listed, self._device),
        }

    def side_by_side(
        self, kernel: Callable[..., tuple[Tensor, Tensor]], states: Tensor | None, *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Call `kernel(states, *inputs)` with the runs of tokens zero-padded to [runs, tokens, ...]."""
        if self.lengths.min() == padded_size(int(self.lengths.max()), self._device):
            output, final = kernel(states, *(each.unflatten(0, (len(self.lengths), -1)) for each in inputs))
            return output.flatten(0, 1), final
        stacks = self._stacks
        with_zeros = (torch.cat([each, torch.zeros_like(each[:1])]) for each in inputs)
        parts = zip(
            *(each.index_select(0, stacks.rows).split(stacks.sizes) for each in with_zeros), strict=True
        )
        outputs, finals = [], []
        for members, own in zip(stacks.members, parts, strict=True):
            initial = None if states is None else states.index_select(0, members)
            output, final = kernel(initial, *(each.unflatten(0, (len(members), -1)) for each in own))
            outputs.append(output.flatten(0, 1))
            finals.append(final)
        return (
            torch.cat(outputs).index_select(0, stacks.token_places),
            torch.cat(finals).index_select(0, stacks.stretch_places),
        )

    @cached_property
    def _stacks(self) -> _Stacks:
        classes = np.ceil(np.log2(self.lengths))
        padding = self._bounds[-1]  # The index of an all-zero token appended after the real ones.
        members = [np.flatnonzero(classes == each) for each in np.unique(classes)]
        rows = []
        for stretches in members:
            lengths = self.lengths[stretches, None]
            offsets = np.arange(padded_size(int(lengths.max()), self._device))
            rows.append(np.where(offsets < lengths, self._bounds[stretches, None] + offsets, padding).ravel())
        return _Stacks(
            [send(each, self._device) for each in members],
            [len(each) for each in rows],
            send(np.concatenate(rows), self._device),
            send(np.concatenate(rows).argsort()[:padding], self._device),
            send(np.concatenate(members).argsort(), self._device),
        )
