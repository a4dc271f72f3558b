"""Choosing the next tokens of a whole batch at once. Nothing here waits for the device before its end."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from arbor.modeling.blocks import Indices
from arbor.modeling.grammars import next_masks, restricted
from arbor.modeling.tensors import send
from arbor.worker.sequence import MAX_BATCH, Sequence

_STRETCH = 256
_OPTIONS = _TEMPERATURE, _GREEDY, _TOP_K, _TOP_P, _MIN_P, _FREQUENCY, _PRESENCE, _REPETITION, _TOP = range(9)
_PENALTIES, _NO_PENALTIES = slice(_FREQUENCY, _REPETITION + 1), (0, 0, 1)


class Drawn(NamedTuple):
    """For each row of a batch."""

    lanes: Indices
    tokens: Indices
    logprobs: NDArray[np.float32]


class Sampler:
    """As in SGLang, logprobs come after penalties and temperature, and before min-p, top-k and top-p."""

    def __init__(self, vocabulary: int, device: torch.device) -> None:
        self._vocabulary, self._device = vocabulary, device
        self._options = np.zeros((MAX_BATCH, len(_OPTIONS)), np.float32)

    def begin(self, sequence: Sequence) -> None:
        """For a sequence that has just got its lane."""
        params, options = sequence.params, self._options[sequence.lane]
        top_k = params.top_k if 0 < params.top_k < self._vocabulary else self._vocabulary
        truncation = (self._vocabulary, 1, 0) if params.greedy else (top_k, params.top_p, params.min_p)
        options[[_TEMPERATURE, _GREEDY]] = 1 if params.greedy else params.temperature, params.greedy
        options[[_TOP_K, _TOP_P, _MIN_P]] = truncation
        options[_PENALTIES] = params.frequency_penalty, params.presence_penalty, params.repetition_penalty
        options[_TOP] = min(sequence.request.top_logprobs_num, self._vocabulary)
        if (options[_PENALTIES] != _NO_PENALTIES).any():
            counts = np.bincount(np.array(sequence.output, np.int64), minlength=self._vocabulary)
            self._counts[sequence.lane] = send(counts, self._device)

    def append_tokens(self, sequences: list[Sequence], logits: Tensor) -> Drawn:
        lanes = np.array([sequence.lane for sequence in sequences])
        options = self._options[lanes]
        draws = [1 - sequence.random.random() for sequence in sequences]
        # [rows, 1] for each option, and then the draws.
        columns = send(np.column_stack([options, draws]).T[..., None], self._device, torch.float32)

        penalised = self._rows(lanes, (options[:, _PENALTIES] != _NO_PENALTIES).any(1))
        if penalised is not None:
            rows, own_lanes = penalised
            logits[rows] = _penalised(logits[rows], self._counts[own_lanes], *columns[_PENALTIES, rows])
        matchers = [sequence.matcher for sequence in sequences]
        logits = restricted(logits, next_masks(matchers, self._device))
        probabilities = logits.div_(columns[_TEMPERATURE]).softmax(-1)

        if options[:, _MIN_P].any():
            probabilities.masked_fill_(
                probabilities < columns[_MIN_P] * probabilities.amax(-1, keepdim=True), 0
            )
        truncated = (options[:, _TOP_K] < self._vocabulary) | (options[:, _TOP_P] < 1)
        if (chosen := self._rows(lanes, truncated)) is not None:
            rows, most = chosen[0], int(options[truncated, _TOP_K].max())
            probabilities[rows] = _truncated(probabilities[rows], most, *columns[_TOP_K : _TOP_P + 1, rows])
        tokens = _draw(probabilities, columns[-1])
        if options[:, _GREEDY].any():
            tokens = probabilities.argmax(-1, keepdim=True).where(columns[_GREEDY] > 0, tokens)
        if penalised is not None:
            rows, own_lanes = penalised
            self._counts[own_lanes, tokens[rows, 0]] += 1

        top = int(options[:, _TOP].max())
        results = [tokens, probabilities.gather(-1, tokens).log()]
        results += logits.log_softmax(-1).topk(top) if top else []
        # Any id is exact in fp32, so one copy brings everything back.
        on_host = torch.cat(results, dim=1).cpu().numpy()
        drawn = Drawn(lanes, on_host[:, 0].astype(np.int64), on_host[:, 1])
        _append(sequences, drawn)
        for row in np.flatnonzero(options[:, _TOP]):
            values, ids = on_host[row, 2:].reshape(2, -1)[:, : int(options[row, _TOP])].tolist()
            pairs = zip(values, map(int, ids), strict=True)
            sequences[row].top_logprobs.append([pair for pair in pairs if pair[0] > -math.inf])
        return drawn

    def _rows(self, lanes: Indices, wanted: NDArray[np.bool_]) -> Tensor | None:
        """The rows of the batch that are wanted, if any, and their lanes."""
        return send(np.stack([np.flatnonzero(wanted), lanes[wanted]]), self._device) if wanted.any() else None

    @cached_property
    def _counts(self) -> Tensor:
        """How often each lane with penalties has drawn each token."""
        return torch.empty(MAX_BATCH, self._vocabulary, device=self._device)


def _append(sequences: list[Sequence], drawn: Drawn) -> None:
    for sequence, token, logprob in zip(
        sequences, drawn.tokens.tolist(), drawn.logprobs.tolist(), strict=True
    ):
        sequence.tokens.append(token)
        sequence.logprobs.append(logprob)
        if sequence.matcher:
            sequence.matcher.advance(token)


def _draw(probabilities: Tensor, draws: Tensor) -> Tensor:
    """Invert the cumulative sum, first by stretches and then within one. Summing it whole is far slower."""
    width = math.gcd(probabilities.shape[1], _STRETCH)
    stretches = probabilities.unflatten(1, (-1, width))
    weights = stretches.sum(-1)
    stretch, point, cumulative = _pick(weights, draws)
    share = 1 - (cumulative.gather(-1, stretch) - point) / weights.gather(-1, stretch)
    first = torch.arange(0, weights.numel(), weights.shape[1], device=weights.device)
    within = stretches.flatten(0, 1).index_select(0, first + stretch[:, 0])
    return _pick(within, share.clamp_(min=1e-7))[0].add_(stretch, alpha=width)


def _pick(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For shares of the total in (0, 1]: the entry there, that point of the cumulative sum, and the sum."""
    cumulative = weights.cumsum(-1)
    points = shares * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points).clamp_(max=weights.shape[1] - 1), points, cumulative


def _penalised(
    logits: Tensor, counts: Tensor, frequency: Tensor, presence: Tensor, repetition: Tensor
) -> Tensor:
    """As in SGLang, only generated tokens count, and the scaling comes last."""
    lowered = logits - counts * frequency - presence
    return torch.where(lowered < 0, lowered * repetition, lowered / repetition).where(counts > 0, logits)


def _truncated(probabilities: Tensor, most: int, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Zeroes what top-k and top-p rule out. As in SGLang, top-p counts the mass before top-k."""
    kept, tokens = probabilities.topk(most)
    beyond = (torch.arange(most, device=kept.device) >= top_k) | (kept.cumsum(-1) - kept > top_p)
    return torch.zeros_like(probabilities).scatter_(-1, tokens, kept.masked_fill_(beyond, 0))
