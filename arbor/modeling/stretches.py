"""Stretches of a tree that do not depend on each other, in the layouts that recurrent kernels take."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from arbor.modeling.blocks import Indices
from arbor.modeling.tensors import padded_size, send

# fla's kernels work through a stretch in chunks of so many tokens.
_FLA_CHUNK = 64


@dataclass(frozen=True)
class _Stacks:
    """Stretches whose lengths differ less than twofold are padded to one length, and share a call."""

    # For each stack, its stretches and its number of tokens with padding.
    members: list[Tensor]
    sizes: list[int]
    # The tokens of all stacks, and where each token and each stretch lies among the results.
    rows: Tensor
    token_places: Tensor
    stretch_places: Tensor


class Stretches:
    """One generation, which all layers share. Inputs and outputs are [tokens, ...], stretch after stretch."""

    def __init__(self, lengths: Indices, device: torch.device) -> None:
        self.lengths, self._device = lengths, device
        self._bounds = np.cumsum([0, *lengths])

    @cached_property
    def for_fla(self) -> dict[str, Tensor]:
        """With these arguments fla takes all stretches in one call, and does not wait for the device."""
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
        """For a kernel that takes states and then inputs, [stretches, tokens, ...] and padded with zeros."""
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
        padding = self._bounds[-1]  # The index of the token of zeros that follows the real tokens.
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
