"""Recurrent and convolution layers over a tree: a token's state goes on to each of its children.

The tree is cut at its forks into *stretches*. Each is an ordinary sequence for the model's own kernel, and
begins in its parent's last state. Stretches with equally many stretches above them are a *generation*.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from arbor.modeling.blocks import Branch
from arbor.modeling.stretches import Stretches
from arbor.modeling.tensors import send

# A recurrent kernel. It takes a batch of token runs (`Stretches`), their initial states (None at the start of
# a sequence) and its inputs, and returns the outputs and each run's final state.
Scan = Callable[..., tuple[Tensor, Tensor]]
# A causal convolution from [rows, context + tokens, channels] to [rows, tokens, channels].
Convolution = Callable[[Tensor], Tensor]

_ROOT = -1


class Recurrence(Protocol):
    """Runs a forward pass's recurrent layers on [tokens, ...]. `mixer` is the layer's number."""

    def scan(self, mixer: int, scan: Scan, inputs: list[Tensor]) -> Tensor: ...

    def convolve(self, mixer: int, convolution: Convolution, reach: int, input: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class Handover:
    """How a forward pass gets recurrent states from earlier passes, and leaves some for later ones."""

    # Indices of the earlier tokens that this pass continues. `read(layer)` gives the states after them.
    resumed: Sequence[int]
    read: Callable[[int], Tensor]
    # Indices of the tokens that later passes may continue. `write(layer, states)` saves their states.
    wanted: Sequence[int]
    write: Callable[[int, Tensor], None]


_NO_HANDOVER = Handover((), lambda _: torch.empty(0), (), lambda *_: None)


@dataclass(frozen=True)
class _Stretch:
    """Consecutive tokens of a prefix tree of sequences, with no fork among them."""

    depth: int
    rows: range
    # The indices, in the prefix tree or KV cache, of the token before this run and of its last token.
    parent: int
    end: int


@dataclass(frozen=True)
class _ScanPlan:
    # `rows` sorts tokens into the order of the kernel calls, and `places` undoes that for the outputs.
    rows: Tensor
    places: Tensor
    # For each kernel call, its runs of tokens and the indices of their initial states (None means zeros).
    generations: list[tuple[Stretches, Tensor | None]]
    # Which of the final states, one for each run of tokens, are saved for later forward passes.
    wanted: Tensor


@dataclass(frozen=True)
class _ConvolutionPlan:
    # `rows` gathers each run of tokens with its left context. `places` picks each token's output.
    rows: Tensor
    places: Tensor
    # Indices of the inputs that later forward passes need as the convolution's left context.
    wanted: Tensor


class TreeRecurrence:
    """Runs recurrent layers over a prefix tree of sequences, giving each fork its parent's state."""

    def __init__(self, branches: list[Branch], handover: Handover = _NO_HANDOVER) -> None:
        self._branches, self._handover = branches, handover
        self._scan_plan: _ScanPlan | None = None
        self._convolution_plans: dict[int, _ConvolutionPlan] = {}

    def scan(self, mixer: int, scan: Scan, inputs: list[Tensor]) -> Tensor:
        if self._scan_plan is None:
            self._scan_plan = self._plan_scan(len(inputs[0]), inputs[0].device)
        plan = self._scan_plan
        sizes = [int(generation.lengths.sum()) for generation, _ in plan.generations]
        parts = zip(*(each.index_select(0, plan.rows).split(sizes) for each in inputs), strict=True)
        outputs, finals = [], []
        earlier = self._resumed_states(mixer)
        for (generation, parents), own in zip(plan.generations, parts, strict=True):
            if parents is None:
                output, final = scan(generation, None, *own)
                earlier.append(final)
            else:
                output, final = scan(generation, _concatenate(earlier).index_select(0, parents), *own)
                earlier = [final]
            outputs.append(output)
            finals.append(final)
        if self._handover.wanted:
            self._handover.write(mixer, _concatenate(finals).index_select(0, plan.wanted))
        return _concatenate(outputs).index_select(0, plan.places)

    def convolve(self, mixer: int, convolution: Convolution, reach: int, input: Tensor) -> Tensor:
        """Convolve the whole prefix tree in one call, since a token needs only its ancestors' inputs."""
        if reach not in self._convolution_plans:
            self._convolution_plans[reach] = self._plan_convolution(reach, len(input), input.device)
        plan, earlier = self._convolution_plans[reach], self._resumed_states(mixer)
        source = torch.cat([input, torch.zeros_like(input[:1]), *(each.flatten(0, 1) for each in earlier)])
        if self._handover.wanted:
            self._handover.write(mixer, source.index_select(0, plan.wanted).unflatten(0, (-1, reach)))
        return convolution(source.index_select(0, plan.rows)[None]).squeeze(0).index_select(0, plan.places)

    def _resumed_states(self, mixer: int) -> list[Tensor]:
        return [self._handover.read(mixer)] if self._handover.resumed else []

    def _plan_scan(self, size: int, device: torch.device) -> _ScanPlan:
        """Batch the runs of tokens by their level in the prefix tree, so that parents are run first."""
        numbers, members = {_ROOT: -1}, defaultdict(list)
        for stretch in self._stretches:
            numbers[stretch.end] = numbers.get(stretch.parent, 0) + 1
            members[numbers[stretch.end]].append(stretch)
        generations, ordered = [], list[_Stretch]()
        earlier = list(self._handover.resumed)
        for number, stretches in sorted(members.items()):
            parents = _indices_of([each.parent for each in stretches], earlier, device) if number else None
            generations.append((Stretches(np.array([len(each.rows) for each in stretches]), device), parents))
            earlier = ([] if number else earlier) + [each.end for each in stretches]
            ordered += stretches
        rows = np.concatenate([np.arange(each.rows.start, each.rows.stop) for each in ordered])
        places = np.pad(rows.argsort(), (0, size - len(rows)))
        wanted = _indices_of(self._handover.wanted, [each.end for each in ordered], device)
        return _ScanPlan(send(rows, device), send(places, device), generations, wanted)

    def _plan_convolution(self, reach: int, size: int, device: torch.device) -> _ConvolutionPlan:
        """Indices that give each token its context, from [`size` inputs, a zero, saved inputs]."""
        resumed = size + 1 + np.arange(len(self._handover.resumed) * reach).reshape(-1, reach)
        last = dict(zip(self._handover.resumed, resumed, strict=True)) | {_ROOT: np.full(reach, size)}
        rows, places, filled = [], np.zeros(size, np.int64), 0
        for stretch in self._stretches:
            own = np.arange(stretch.rows.start, stretch.rows.stop)
            rows.append(np.concatenate([last[stretch.parent], own]))
            last[stretch.end] = rows[-1][-reach:]
            places[own] = filled + np.arange(len(own))
            filled += len(rows[-1])
        wanted = np.array([last[slot] for slot in self._handover.wanted], np.int64).ravel()
        return _ConvolutionPlan(*(send(each, device) for each in (np.concatenate(rows), places, wanted)))

    @cached_property
    def _stretches(self) -> list[_Stretch]:
        """This pass's tokens in runs, cut at forks and wherever a state is saved. Parents come first."""
        branches = self._branches
        parents = [int(b.path[-b.fresh - 1]) if b.fresh < len(b.path) else _ROOT for b in branches]
        slots = np.concatenate([branch.path[-branch.fresh :] for branch in branches])
        depths = np.concatenate([branch.positions for branch in branches])
        bounds = np.cumsum([0, *(branch.fresh for branch in branches)])
        parent_of_row = np.roll(slots, 1)
        parent_of_row[bounds[:-1]] = parents
        forks = 1 + np.flatnonzero(np.isin(slots, [*self._handover.wanted, *parents]))
        cuts = np.union1d(bounds, forks).tolist()
        stretches = (
            _Stretch(depths[first], range(first, end), int(parent_of_row[first]), int(slots[end - 1]))
            for first, end in pairwise(cuts)
        )
        return sorted(stretches, key=lambda stretch: stretch.depth)


def _indices_of(slots: Sequence[int], among: list[int], device: torch.device) -> Tensor:
    place_of = {slot: place for place, slot in enumerate(among)}
    return send([place_of[slot] for slot in slots], device, torch.int64)


def _concatenate(tensors: list[Tensor]) -> Tensor:
    """Concatenate tensors, without the copy that `torch.cat` makes of a single one."""
    return torch.cat(tensors) if len(tensors) > 1 else tensors[0]
