"""Draws the next tokens of a whole batch at once, and waits for the device only to read the results."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from arbor.modeling.blocks import Indices
from arbor.modeling.grammars import apply_masks, next_masks
from arbor.modeling.tensors import send
from arbor.protocol.tokens import Floats
from arbor.worker.sequence import MAX_BATCH, Sequence

_SEGMENT = 256
# Rows are sorted for top-k and top-p this many at a time, since a sort takes some 30 bytes a logit.
_ROWS_PER_SORT = 64
# The columns of the table that holds each running sequence's sampling options.
_TEMPERATURE, _GREEDY, _TOP_K, _TOP_P, _MIN_P, _TOP_LOGPROBS, _FREQUENCY, _PRESENCE, _REPETITION = range(9)
_PENALTIES, _NO_PENALTIES = slice(_FREQUENCY, _REPETITION + 1), (0, 0, 1)


class Drawn(NamedTuple):
    """The tokens just sampled and their logprobs. `lanes` has each one's index among running sequences."""

    lanes: Indices
    tokens: Indices
    logprobs: Floats


class BatchSampler:
    """Draws tokens. As in SGLang, logprobs come after penalties and temperature, and before truncation."""

    def __init__(self, vocabulary: int, device: torch.device) -> None:
        self._vocabulary, self._device = vocabulary, device
        self._options = np.zeros((MAX_BATCH, _REPETITION + 1), np.float32)

    def begin(self, sequence: Sequence) -> None:
        """Record the sampling options and penalty counts of a sequence that has just started running."""
        params, options = sequence.params, self._options[sequence.lane]
        top_k = params.top_k if 0 < params.top_k < self._vocabulary else self._vocabulary
        truncation = (self._vocabulary, 1, 0) if params.greedy else (top_k, params.top_p, params.min_p)
        options[_TEMPERATURE] = 1 if params.greedy else params.temperature
        options[_GREEDY] = params.greedy
        options[[_TOP_K, _TOP_P, _MIN_P]] = truncation
        options[_PENALTIES] = params.frequency_penalty, params.presence_penalty, params.repetition_penalty
        options[_TOP_LOGPROBS] = min(sequence.request.top_logprobs_num, self._vocabulary)
        if (options[_PENALTIES] != _NO_PENALTIES).any():
            counts = np.bincount(np.array(sequence.output, np.int64), minlength=self._vocabulary)
            self._counts[sequence.lane] = send(counts, self._device)

    def append_tokens(self, sequences: list[Sequence], logits: Tensor) -> Drawn:
        lanes = np.array([sequence.lane for sequence in sequences])
        options = self._options[lanes]
        draws = [1 - sequence.random.random() for sequence in sequences]
        # All sampling options and the random draws go to the device in one copy, as [rows, 1] columns.
        columns = send(np.column_stack([options, draws]).T[..., None], self._device, torch.float32)

        penalised = np.flatnonzero((options[:, _PENALTIES] != _NO_PENALTIES).any(1))
        if len(penalised):
            rows, own_lanes = send(np.stack([penalised, lanes[penalised]]), self._device)
            logits[rows] = _penalised(logits[rows], self._counts[own_lanes], *columns[_PENALTIES, rows])
        logits = apply_masks(logits, next_masks([sequence.matcher for sequence in sequences], self._device))
        probabilities = logits.div_(columns[_TEMPERATURE]).softmax(-1)
        _truncate(probabilities, options, columns)
        tokens = _draw(probabilities, columns[-1])
        if options[:, _GREEDY].any():
            tokens = probabilities.argmax(-1, keepdim=True).where(columns[_GREEDY] > 0, tokens)
        if len(penalised):
            self._counts[own_lanes, tokens[rows, 0]] += 1

        results = [tokens, probabilities.gather(-1, tokens).log()]
        if most := int(options[:, _TOP_LOGPROBS].max()):
            results += logits.log_softmax(-1).topk(most)
        # Token ids are exact in fp32, so they come back to the CPU in one copy with the logprobs.
        on_host = torch.cat(results, dim=1).cpu().numpy()
        drawn = Drawn(lanes, on_host[:, 0].astype(np.int64), on_host[:, 1])
        _append(sequences, drawn)
        for row in np.flatnonzero(options[:, _TOP_LOGPROBS]):
            _append_top_logprobs(sequences[row], *on_host[row, 2:].reshape(2, -1))
        return drawn

    @cached_property
    def _counts(self) -> Tensor:
        """[running sequences, vocabulary]: how often each token was drawn, for repetition penalties."""
        return torch.empty(MAX_BATCH, self._vocabulary, device=self._device)


def _append(sequences: list[Sequence], drawn: Drawn) -> None:
    tokens, logprobs = drawn.tokens.tolist(), drawn.logprobs.tolist()
    for sequence, token, logprob in zip(sequences, tokens, logprobs, strict=True):
        sequence.tokens.append(token)
        sequence.logprobs.append(logprob)
        if sequence.matcher:
            sequence.matcher.advance(token)


def _append_top_logprobs(sequence: Sequence, logprobs: Floats, tokens: Floats) -> None:
    pairs = zip(logprobs[: sequence.request.top_logprobs_num].tolist(), map(int, tokens), strict=False)
    sequence.top_logprobs.append([pair for pair in pairs if pair[0] > -math.inf])


def _draw(probabilities: Tensor, draws: Tensor) -> Tensor:
    """Sample each row's token in two stages, a vocabulary segment and then within it, to save a cumsum."""
    width = math.gcd(probabilities.shape[1], _SEGMENT)
    segments = probabilities.unflatten(1, (-1, width))
    weights = segments.sum(-1)
    segment, point, cumulative = _pick(weights, draws)
    share = 1 - (cumulative.gather(-1, segment) - point) / weights.gather(-1, segment)
    first = torch.arange(0, weights.numel(), weights.shape[1], device=weights.device)
    within = segments.flatten(0, 1).index_select(0, first + segment[:, 0])
    return _pick(within, share.clamp_(min=1e-7))[0].add_(segment, alpha=width)


def _pick(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sample by inverse CDF at `shares` in (0, 1]. Returns the indices, the points sought and the cumsum."""
    # A GPU sums in fp64, since its parallel sum in fp32 can give a token of weight zero a chance.
    cumulative = weights.cumsum(-1, dtype=torch.float64 if weights.is_cuda else None)
    points = shares * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points).clamp_(max=weights.shape[1] - 1), points, cumulative


def _penalised(
    logits: Tensor, counts: Tensor, frequency: Tensor, presence: Tensor, repetition: Tensor
) -> Tensor:
    """Apply penalties as SGLang does: only generated tokens count, and repetition is applied last."""
    lowered = logits - counts * frequency - presence
    return torch.where(lowered < 0, lowered * repetition, lowered / repetition).where(counts > 0, logits)


def _truncate(probabilities: Tensor, options: Floats, columns: Tensor) -> None:
    """Zero what min-p, top-k and top-p rule out. As in SGLang, top-p counts the mass before top-k."""
    if options[:, _MIN_P].any():
        least = columns[_MIN_P] * probabilities.amax(-1, keepdim=True)
        probabilities.masked_fill_(probabilities < least, 0)
    # Sorting is slow, so only the rows that need it are sorted.
    wanted = np.flatnonzero((options[:, _TOP_K] < probabilities.shape[1]) | (options[:, _TOP_P] < 1))
    for first in range(0, len(wanted), _ROWS_PER_SORT):
        some = wanted[first : first + _ROWS_PER_SORT]
        rows, most = send(some, probabilities.device), int(options[some, _TOP_K].max())
        kept, tokens = probabilities[rows].topk(most)
        beyond_k = torch.arange(most, device=kept.device) >= columns[_TOP_K, rows]
        kept.masked_fill_(beyond_k | (kept.cumsum(-1) - kept > columns[_TOP_P, rows]), 0)
        probabilities.index_fill_(0, rows, 0)[rows[:, None], tokens] = kept
