"""The logprob and entropy of each scored token. Logits are computed a chunk at a time, to bound memory."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from arbor.modeling.blocks import Indices
from arbor.modeling.compiling import run_compiled
from arbor.modeling.grammars import Grammars, Mask, apply_masks, stack_masks
from arbor.modeling.model import LanguageModel
from arbor.modeling.network import LogitTransform
from arbor.modeling.tensors import send
from arbor.protocol.messages import Turn

# A table of tokens to score. Each has its number in the batch, its id, the place of the hidden state that
# predicts it, a temperature, the number of a grammar's mask, and whether it is its position's only target.
Targets = NDArray[np.void]
NO_TARGETS: Targets = np.zeros(
    0, [("number", int), ("id", int), ("place", int), ("temperature", float), ("mask", int), ("alone", bool)]
)
# Scored by a pass that has no targets, since FSDP needs a gradient to reach every weight on every rank.
DUMMY_TARGET: Targets = np.array([(-1, 0, 0, 1, 0, True)], NO_TARGETS.dtype)


@dataclass(frozen=True)
class LogitChunk:
    """Rows of logits to compute at once, with a temperature and a grammar's mask for each."""

    temperatures: NDArray[np.float64]
    masks: list[Mask | None]
    # For each token to score, its row of logits and its id.
    rows: Indices
    targets: Indices

    def score(self, model: LanguageModel, states: Tensor) -> tuple[Tensor, Tensor]:
        device = model.device
        return run_compiled(
            model.fast_paths,
            "compiled logprobs",
            _logprobs_and_entropies,
            model.head_outputs(states),
            model.logit_transform,
            send(self.temperatures, device, torch.float32),
            stack_masks(self.masks, model.config.vocab_size, device),
            send(self.rows, device),
            send(self.targets, device),
        )


class Scoring:
    """Lists the tokens of turns that are to be scored, and scores any selection of them."""

    def __init__(self, grammars: Grammars) -> None:
        self._grammars = grammars
        # The distinct masks of the turns' grammars, each with its number.
        self._masks: dict[Mask | None, int] = {None: 0}

    def targets(self, turns: list[Turn], places: Indices, first_number: int = 0) -> Targets:
        """The turns' scored tokens in order. `places` has the hidden state of each completion token."""
        lengths = [turn.completion_length for turn in turns]
        widths = np.repeat([turn.scored_length // turn.completion_length for turn in turns], lengths)
        temperatures = np.repeat([float(turn.temperature) for turn in turns], lengths)
        masks = np.concatenate([self._mask_numbers(turn) for turn in turns])
        ids = np.concatenate([turn.scored for turn in turns])
        of_positions = (each.repeat(widths) for each in (places, temperatures, masks, widths == 1))
        return np.rec.fromarrays([first_number + np.arange(len(ids)), ids, *of_positions], NO_TARGETS.dtype)

    def _mask_numbers(self, turn: Turn) -> Indices:
        if not turn.grammar:
            return np.zeros(turn.completion_length, np.int64)
        masks = self._grammars.matcher(turn.grammar.text()).masks_of(turn.completion.tolist())
        return np.array([self._masks.setdefault(mask, len(self._masks)) for mask in masks], np.int64)

    def score(
        self, model: LanguageModel, states: Tensor, targets: Targets, logits: int, keeps_logits: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The targets' logprobs and entropies. Entropies carry no gradient.

        `logits` is the most to compute at once. With `keeps_logits`, so many may stay for the backward pass.
        """
        masks, vocabulary = list(self._masks), model.config.vocab_size
        by_slopes = states.requires_grad and targets["alone"].all() and not _head_is_trained(model)
        # Tokens with equal hidden state, temperature and mask share a row of logits. If gradients are taken
        # in the forward pass, their ids must be equal too, since a row has only one gradient.
        shared = ["place", "temperature", "mask", *(["id"] if by_slopes else [])]
        distinct, rows = np.unique(targets[shared], return_inverse=True)
        # Each distinct pair of a row of logits and an id is scored once. The pairs are sorted by row.
        pairs, pair_of_token = np.unique(rows * vocabulary + targets["id"], return_inverse=True)
        rows, ids = np.divmod(pairs, vocabulary)

        size = max(1, logits // vocabulary)
        # Chunks are cut from the end, so that the last, which alone may keep its logits, is full.
        bounds = np.arange(len(distinct), -size, -size).clip(min=0)[::-1]
        predicting = states.index_select(0, send(distinct["place"].copy(), model.device))
        results = []
        for part, (start, end) in zip(
            predicting.split(np.diff(bounds).tolist()), pairwise(bounds), strict=True
        ):
            own, scored = distinct[start:end], slice(*rows.searchsorted([start, end]))
            chunk = LogitChunk(
                own["temperature"].copy(), [masks[n] for n in own["mask"]], rows[scored] - start, ids[scored]
            )
            if by_slopes:
                results.append(_BySlopes.apply(part, model, chunk))  # type: ignore[no-untyped-call]
            elif keeps_logits and end == len(distinct):
                results.append(chunk.score(model, part))
            else:
                results.append(checkpoint(chunk.score, model, part, use_reentrant=False))
        logprobs, entropies = zip(*results, strict=True)
        of_tokens = send(pair_of_token, model.device)
        return torch.cat(logprobs)[of_tokens], torch.cat(entropies)[of_tokens]


def _head_is_trained(model: LanguageModel) -> bool:
    return model.head.weight.requires_grad or model.head in model.adapter.matrices


class _BySlopes(torch.autograd.Function):
    """Logprobs under a frozen head, with their *slopes*, the gradients by hidden state, taken at once.

    The backward pass then only scales the slopes. This makes two products with the head, where computing the
    logits again would make three.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, model: LanguageModel, chunk: LogitChunk) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            leaf = states.detach().requires_grad_()
            logprobs, entropies = chunk.score(model, leaf)
        ctx.save_for_backward(*torch.autograd.grad(logprobs, leaf, torch.ones_like(logprobs)))
        ctx.mark_non_differentiable(entropies)
        return logprobs.detach(), entropies

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        (slopes,) = ctx.saved_tensors
        return slopes * gradient[:, None], None, None


def _logprobs_and_entropies(
    outputs: Tensor,
    transform: LogitTransform,
    temperatures: Tensor,
    masks: Tensor | None,
    rows: Tensor,
    targets: Tensor,
) -> tuple[Tensor, Tensor]:
    # The logits are not divided in place, since that fragments glibc's heap, which grows by gigabytes.
    logprobs = apply_masks(transform(outputs) / temperatures[:, None], masks).log_softmax(-1)
    chosen = logprobs.flatten().index_select(0, rows * logprobs.shape[1] + targets)
    # Entropies come last, so that checkpointing, which stops once it has what gradients need, skips them.
    with torch.no_grad():
        # `nansum` skips the tokens that a grammar rules out, for which p * log(p) is 0 times infinity.
        return chosen, -logprobs.exp().mul_(logprobs).nansum(-1)[rows]
