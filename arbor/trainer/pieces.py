"""Computes a prefix tree of sequences in several forward passes, keeping shared prefixes between them.

Later passes read a prefix's keys, values and states as detached tensors. Gradients add up in those, and go
backward through the prefix once, after its last micro-batch.
"""

from collections.abc import Hashable, Iterable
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
from arbor.trainer.tree import Tree

HIDDEN, ROUTING = "hidden", "routing"
# A forward pass's results by name: hidden states, routing sums, and each layer's keys, values or states.
Outputs = dict[Hashable, Tensor]

# Dummy tokens for a sharded rank that has no work in a pass, but must join the pass's collectives.
FILLER = [0, 0, 0, 0]


@dataclass(frozen=True)
class Piece:
    """The part of a batch's prefix tree that one forward pass computes."""

    tree: Tree
    slots: Indices
    # Prefixes computed by earlier forward passes, whose keys, values and recurrent states this one may read.
    prefixes: list["Prefix"]
    # Indices of the tokens from which later forward passes continue. None if only one micro-batch uses this.
    forks: list[int] | None = None
    # How often each token counts in the sums for the experts' load-balancing loss. None without that loss.
    repeats: Indices | None = None

    def forward(self, model: LanguageModel) -> Outputs:
        if not len(self.slots):
            return {HIDDEN: model.sequence_states(FILLER)}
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
        forked = [each for each in self._prefixes_with_tokens() if each.piece.forks]
        branches = [Branch(places[each.path], each.fresh) for each in self.tree.branches(self.slots)]
        handover = Handover(
            [int(places[slot]) for each in forked for slot in each.piece.forks or []],
            lambda mixer: torch.cat([each.leaves["states", mixer] for each in forked]),
            places[self.forks or []].tolist(),
            hand_on_states,
        )
        tree = TreePass(model.attention(branches), store, TreeRecurrence(branches, handover))
        router_logits: list[Tensor] = []
        tokens = self.tree.tokens[self.slots]
        hidden = model.tree_states(tokens, tree, None if self.repeats is None else router_logits)
        outputs: Outputs = {HIDDEN: hidden, **(handed_on or {})}
        handed_on = None
        if self.repeats is not None:
            outputs[ROUTING] = routing_of(router_logits, send(self.repeats, model.device), model.config)
        return outputs

    def hidden_states(self, own: Tensor, slots: Indices) -> tuple[Tensor, Indices]:
        """The prefixes' hidden states followed by `own`, and the row there of each token in `slots`."""
        return self._after_prefixes(HIDDEN, own), self._places()[slots]

    def _prefixes_with_tokens(self) -> list["Prefix"]:
        return [prefix for prefix in self.prefixes if len(prefix.piece.slots)]

    def _places(self) -> Indices:
        """Maps a token's index in the prefix tree to its row among the prefixes' tokens and this pass's."""
        slots = np.concatenate([*(prefix.piece.slots for prefix in self._prefixes_with_tokens()), self.slots])
        places = np.empty(len(self.tree.tokens), np.int64)
        places[slots] = np.arange(len(slots))
        return places

    def _after_prefixes(self, name: Hashable, own: Tensor) -> Tensor:
        earlier = [prefix.leaves[name] for prefix in self._prefixes_with_tokens()]
        return torch.cat([*earlier, own]) if earlier else own


class Prefix:
    """The results for a prefix that several micro-batches share, kept until its backward pass."""

    def __init__(self, piece: Piece, outputs: Outputs) -> None:
        self.piece = piece
        # These tensors keep the autograd graph alive. If None, the forward pass is rerun before the backward.
        self.outputs: Outputs | None = outputs if outputs[HIDDEN].requires_grad else None
        self.leaves = {
            name: each.detach().requires_grad_(each.requires_grad) for name, each in outputs.items()
        }
        for leaf in self.leaves.values():
            # Many micro-batches' gradients add up in this tensor, so they are summed in fp32.
            leaf.grad_dtype = torch.float32
        if self.outputs:
            # A zero gradient is set, since FSDP gathers a layer's weights only if a gradient reaches it.
            self.leaves[HIDDEN].grad = torch.zeros_like(self.leaves[HIDDEN], dtype=torch.float32)

    def gradients(self) -> Outputs:
        return {name: leaf.grad for name, leaf in self.leaves.items() if leaf.grad is not None}


def leaves_of(prefixes: Iterable[Prefix]) -> list[Tensor]:
    """The prefixes' detached outputs, in which later micro-batches' gradients accumulate."""
    return [leaf for prefix in prefixes for leaf in prefix.leaves.values() if leaf.requires_grad]
