"""Computes a prefix tree of sequences in several forward passes, keeping prefixes between them.

A prefix is shared by several micro-batches, or is a part of a sequence too long for one. Later passes read
its keys, values, states and logprobs as detached tensors. Gradients add up in those, and go backward through
the prefix once, after its last micro-batch.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from arbor.modeling.blocks import Branch, Indices
from arbor.modeling.model import LanguageModel
from arbor.modeling.recurrence import Handover, TreeRecurrence
from arbor.modeling.tensors import send
from arbor.modeling.tree_pass import TreePass
from arbor.trainer.routing import routing_of
from arbor.trainer.scoring import Targets
from arbor.trainer.tree import Tree

LOGPROBS, ENTROPIES, ROUTING = "logprobs", "entropies", "routing"
# A forward pass's results by name: scores, routing sums, and each layer's keys, values or states.
Outputs = dict[Hashable, Tensor]
# Takes hidden states and the targets that they predict. Returns logprobs and entropies.
Score = Callable[[LanguageModel, Tensor, Targets], tuple[Tensor, Tensor]]

# Dummy tokens for a sharded rank that has no work in a pass, but must join the pass's collectives.
FILLER = [0, 0, 0, 0]


@dataclass(frozen=True)
class Piece:
    """The part of a batch's prefix tree that one forward pass computes."""

    tree: Tree
    slots: Indices
    # The scored tokens that these predict, with places among `slots`.
    targets: Targets
    score: Score
    # Prefixes computed by earlier forward passes, whose keys, values and recurrent states this one may read.
    prefixes: list["Prefix"]
    # Indices of the tokens from which later forward passes continue. None if this is no prefix.
    forks: list[int] | None = None
    # How often each token counts in the sums for the experts' load-balancing loss. None without that loss.
    repeats: Indices | None = None

    def forward(self, model: LanguageModel) -> Outputs:
        states, outputs = self._states(model) if len(self.slots) else (model.sequence_states(FILLER), {})
        logprobs, entropies = self.score(model, states, self.targets)
        return outputs | {LOGPROBS: logprobs, ENTROPIES: entropies}

    def _states(self, model: LanguageModel) -> tuple[Tensor, Outputs]:
        """The final hidden states, and the other outputs of the layers."""
        # The keys, values and states that later forward passes will read. The variable is cleared after this
        # pass, or checkpointing would keep it alive and the autograd graph would hold itself in a cycle.
        handed_on: Outputs | None = None if self.forks is None else {}

        def store(mixer: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
            if handed_on is not None:
                handed_on["key", mixer], handed_on["value", mixer] = key, value
            return self._after_prefixes(("key", mixer), key), self._after_prefixes(("value", mixer), value)

        def hand_on_states(mixer: int, states: Tensor) -> None:
            if handed_on is not None:
                handed_on["states", mixer] = states

        places = self._places()
        forked = [each for each in self.prefixes if each.piece.forks]
        branches = [Branch(places[each.path], each.fresh) for each in self.tree.branches(self.slots)]
        handover = Handover(
            [int(places[slot]) for each in forked for slot in each.piece.forks or []],
            lambda mixer: torch.cat([each.leaves["states", mixer].to(model.device) for each in forked]),
            places[self.forks or []].tolist(),
            hand_on_states,
        )
        tree = TreePass(model.attention(branches), store, TreeRecurrence(branches, handover))
        router_logits: list[Tensor] = []
        tokens = self.tree.tokens[self.slots]
        states = model.tree_states(tokens, tree, None if self.repeats is None else router_logits)
        outputs, handed_on = handed_on or {}, None
        if self.repeats is not None:
            outputs[ROUTING] = routing_of(router_logits, send(self.repeats, model.device), model.config)
        return states, outputs

    def scores(self, outputs: Outputs, numbers: Indices) -> tuple[Tensor, Tensor]:
        """The logprobs and entropies of these scored tokens, from `outputs` or from a prefix's."""
        pieces = [*(prefix.piece for prefix in self.prefixes), self]
        known = np.concatenate([piece.targets["number"] for piece in pieces])
        order = known.argsort()
        rows = send(order[known.searchsorted(numbers, sorter=order)], outputs[LOGPROBS].device)
        logprobs, entropies = (self._after_prefixes(name, outputs[name]) for name in (LOGPROBS, ENTROPIES))
        return logprobs.index_select(0, rows), entropies.index_select(0, rows)

    def _places(self) -> Indices:
        """Maps a token's index in the prefix tree to its row among the prefixes' tokens and this pass's."""
        slots = np.concatenate([*(prefix.piece.slots for prefix in self.prefixes), self.slots])
        places = np.empty(len(self.tree.tokens), np.int64)
        places[slots] = np.arange(len(slots))
        return places

    def _after_prefixes(self, name: Hashable, own: Tensor) -> Tensor:
        earlier = [prefix.leaves[name].to(own.device) for prefix in self.prefixes]
        return torch.cat([*earlier, own]) if earlier else own


class Prefix:
    """The results of a pass that later ones continue, kept until its backward pass."""

    def __init__(self, piece: Piece, outputs: Outputs, trains: bool, device: torch.device) -> None:
        """The layers' keys, values and states are kept on `device`, and so are their gradients."""
        self.piece = piece
        # These tensors keep the autograd graph alive. If None, the forward pass is rerun before the backward.
        self.outputs: Outputs | None = outputs if outputs[LOGPROBS].requires_grad else None
        self.leaves: Outputs = {}
        for name, output in outputs.items():
            leaf = output.detach()
            if not self.outputs and isinstance(name, tuple):
                # Values can be a view of a layer's whole projection, which only a copy lets go of.
                leaf = leaf.to(device, copy=True)
            self.leaves[name] = leaf.requires_grad_(output.requires_grad if self.outputs else trains)
            # Many passes' gradients add up in this tensor, so they are summed in fp32.
            leaf.grad_dtype = torch.float32
        self.leaves[ENTROPIES].requires_grad_(False)
        if trains:
            # A zero gradient is set, since FSDP gathers a layer's weights only if a gradient reaches it.
            self.leaves[LOGPROBS].grad = torch.zeros_like(self.leaves[LOGPROBS])

    def gradients(self) -> Outputs:
        return {name: leaf.grad for name, leaf in self.leaves.items() if leaf.grad is not None}


def leaves_of(prefixes: Iterable[Prefix]) -> list[Tensor]:
    """The prefixes' detached outputs, in which later passes' gradients accumulate."""
    return [leaf for prefix in prefixes for leaf in prefix.leaves.values() if leaf.requires_grad]
