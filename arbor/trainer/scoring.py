"""The logprob and entropy of each scored token, with logits only there and only a chunk at a time."""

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
    """Rows of logits, and the tokens that are scored in them."""

    temperatures: NDArray[np.float64]
    masks: list[Mask | None]
    # For each token that is scored.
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

    `places` says for each completion token which of the hidden `states` predicts it. A chunk has at most
    so many `logits`.
    """
    lengths = [turn.completion_length for turn in turns]
    masks, mask_numbers = _masks(turns, grammars)
    temperatures = np.repeat([float(turn.temperature) for turn in turns], lengths)
    targets = np.concatenate([turn.scored for turn in turns], dtype=np.int64)
    by_slopes = states.requires_grad and len(targets) == len(places) and not _head_is_trained(model)
    # Tokens at one place, temperature and mask share a row of logits, but a slope is that of one target.
    wanted = np.rec.fromarrays([places, temperatures, mask_numbers, *([targets] if by_slopes else [])])
    _, firsts, rows = np.unique(wanted, return_index=True, return_inverse=True)
    rows = rows.repeat(np.repeat([turn.scored_length // turn.completion_length for turn in turns], lengths))
    # Each distinct target of each row, in the order of the rows.
    pairs, pair_of_token = np.unique(rows * model.config.vocab_size + targets, return_inverse=True)
    rows, targets = np.divmod(pairs, model.config.vocab_size)

    size = max(1, logits // model.config.vocab_size)
    # The last chunk's logits are never computed again, so that is a whole one.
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
    """Under a frozen head, a row's logprob depends on its hidden state alone.

    That gradient is taken while the logits are at hand, and the backward pass only scales it. This makes two
    products with the head, where computing the logits again would make three.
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
    """The distinct masks, which are few, and for each completion token the number of its own."""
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
    # Divided in place, the logits leave gaps that glibc cannot use again, and the heap grows by gigabytes.
    logprobs = apply_masks(transform(outputs) / temperatures[:, None], masks).log_softmax(-1)
    chosen = logprobs.flatten().index_select(0, rows * logprobs.shape[1] + targets)
    # Last, since a recomputation stops once it has what the gradient needs.
    with torch.no_grad():
        # A token that is ruled out gives 0 times infinity.
        return chosen, -logprobs.exp().mul_(logprobs).nansum(-1)[rows]
