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


def score(
    model: LanguageModel, states: Tensor, places: Indices, turns: list[Turn], grammars: Grammars, logits: int
) -> tuple[Tensor, Tensor]:
    """Logprobs and entropies, [tokens], of the turns' scored tokens in order. Entropies carry no gradient.

    `places` says for each completion token which of the hidden `states` predicts it. `logits` is the most
    logits to compute at once.
    """
    lengths = [turn.completion_length for turn in turns]
    masks, mask_numbers = _masks(turns, grammars)
    temperatures = np.repeat([float(turn.temperature) for turn in turns], lengths)
    targets = np.concatenate([turn.scored for turn in turns], dtype=np.int64)
    by_slopes = states.requires_grad and len(targets) == len(places) and not _head_is_trained(model)
    # Tokens with equal hidden state, temperature and mask share a row of logits. If gradients are taken in
    # the forward pass, their targets must be equal too, since a row has only one gradient.
    wanted = np.rec.fromarrays([places, temperatures, mask_numbers, *([targets] if by_slopes else [])])
    _, firsts, rows = np.unique(wanted, return_index=True, return_inverse=True)
    rows = rows.repeat(np.repeat([turn.scored_length // turn.completion_length for turn in turns], lengths))
    # Each distinct pair of a row of logits and a target is scored once. The pairs are sorted by row.
    pairs, pair_of_token = np.unique(rows * model.config.vocab_size + targets, return_inverse=True)
    rows, targets = np.divmod(pairs, model.config.vocab_size)

    size = max(1, logits // model.config.vocab_size)
    # Chunks are cut from the end, so the last is full: it alone keeps its logits for the backward pass.
    bounds = np.arange(len(firsts), -size, -size).clip(min=0)[::-1]
    predicting = states.index_select(0, send(places[firsts], model.device)).split(np.diff(bounds).tolist())
    results = []
    for part, (start, end) in zip(predicting, pairwise(bounds), strict=True):
        own, scored = firsts[start:end], slice(*rows.searchsorted([start, end]))
        chunk = LogitChunk(
            temperatures[own], [masks[n] for n in mask_numbers[own]], rows[scored] - start, targets[scored]
        )
        if by_slopes:
            results.append(_BySlopes.apply(part, model, chunk))  # type: ignore[no-untyped-call]
        elif end < len(firsts):
            results.append(checkpoint(chunk.score, model, part, use_reentrant=False))
        else:
            results.append(chunk.score(model, part))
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


def _masks(turns: list[Turn], grammars: Grammars) -> tuple[list[Mask | None], Indices]:
    """The distinct masks of the turns' grammars, and for each completion token the index of its mask."""
    distinct: dict[Mask | None, int] = {None: 0}
    numbers = []
    for turn in turns:
        if turn.grammar:
            masks = grammars.matcher(turn.grammar.text()).masks_of(turn.completion.tolist())
            numbers.append(np.array([distinct.setdefault(mask, len(distinct)) for mask in masks], int))
        else:
            numbers.append(np.zeros(turn.completion_length, int))
    return list(distinct), np.concatenate(numbers)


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
