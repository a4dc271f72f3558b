"""Recurrent and convolution layers over a tree: a token's state goes on to each of its children.

The row is cut into *stretches*, within which the tree does not fork. Each is an ordinary sequence for the
model's own kernel, and begins in the state in which its parent ended.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from arbor.modeling.blocks import Branch
from arbor.modeling.tensors import padded, send

# Takes inputs, [stretches, tokens, ...] and padded with zeros, the stretches' lengths, and the states
# before them unless they begin at a root. Gives the outputs, and the states after them.
Scan = Callable[[list[Tensor], Tensor, Tensor | None], tuple[Tensor, Tensor]]

_ROOT = -1


@dataclass(frozen=True)
class _Stretch:
    depth: int
    rows: range
    # The slots of the token before it, and of its own last.
    parent: int
    end: int


@dataclass(frozen=True)
class _Stack:
    """Stretches that one call of a kernel computes side by side."""

    stretches: list[_Stretch]
    lengths: Tensor
    longest: int


class Recurrence:
    """The order in which one forward pass scans its tree. All layers share it."""

    def __init__(self, branches: list[Branch], wanted: Collection[int], size: int, device: torch.device):
        """The states after the `wanted` slots will be among those given back. The row has `size` tokens."""
        self._stacks, rows = list[_Stack](), list[int]()
        places = np.zeros(size, np.int64)
        for stretches in _side_by_side(_stretches(branches, wanted)):
            lengths = [len(stretch.rows) for stretch in stretches]
            longest = padded(max(lengths), device)
            self._stacks.append(_Stack(stretches, send(lengths, device), longest))
            for stretch, length in zip(stretches, lengths, strict=True):
                places[stretch.rows] = len(rows) + np.arange(length)
                rows += [*stretch.rows, *[size] * (longest - length)]
        self._rows, self._places = send(rows, device), send(places, device)

    def __call__(
        self, scan: Scan, inputs: list[Tensor], before: Mapping[int, Tensor]
    ) -> tuple[Tensor, dict[int, Tensor]]:
        """Inputs and outputs are [tokens, ...]. States are by slot, and `before` has earlier passes'."""
        sizes = [len(stack.stretches) * stack.longest for stack in self._stacks]
        with_zeros = (torch.cat([each, torch.zeros_like(each[:1])]) for each in inputs)
        stacked = zip(*(each.index_select(0, self._rows).split(sizes) for each in with_zeros), strict=True)
        outputs, states = [], dict(before)
        for stack, parts in zip(self._stacks, stacked, strict=True):
            parents = [stretch.parent for stretch in stack.stretches]
            initial = None if _ROOT in parents else torch.stack([states[parent] for parent in parents])
            output, final = scan(
                [part.unflatten(0, (len(parents), -1)) for part in parts], stack.lengths, initial
            )
            outputs.append(output.flatten(0, 1))
            states.update(zip((stretch.end for stretch in stack.stretches), final, strict=True))
        return torch.cat(outputs).index_select(0, self._places), states


def _parent(branch: Branch) -> int:
    return int(branch.path[-branch.fresh - 1]) if branch.fresh < len(branch.path) else _ROOT


def _stretches(branches: list[Branch], wanted: Collection[int]) -> list[_Stretch]:
    forks = {*wanted, *map(_parent, branches), *(int(branch.path[-1]) for branch in branches)}
    stretches, first, row = [], 0, 0
    for branch in branches:
        parent = _parent(branch)
        for depth, slot in zip(branch.positions, branch.path[-branch.fresh :].tolist(), strict=True):
            row += 1
            if slot in forks:
                stretches.append(_Stretch(depth, range(first, row), parent, slot))
                first, parent = row, slot
    return stretches


def _side_by_side(stretches: list[_Stretch]) -> list[list[_Stretch]]:
    """Parents come before their children. Lengths in a group differ less than twofold."""
    generations: dict[int, int] = {_ROOT: -1}
    groups = defaultdict(list)
    for stretch in sorted(stretches, key=lambda stretch: stretch.depth):
        generation = generations[stretch.end] = generations.get(stretch.parent, 0) + 1
        groups[generation, (len(stretch.rows) - 1).bit_length()].append(stretch)
    return [groups[key] for key in sorted(groups)]
