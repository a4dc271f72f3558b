"""Choosing each sequence's next token, and knowing when it is finished."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from arbor.modeling.grammars import restricted
from arbor.worker.sequence import SamplingParams, Sequence

_STRETCH = 256


def append_tokens(sequences: list[Sequence], logits: Tensor) -> None:
    """Draw one token per sequence. As in SGLang, logprobs come after temperature, before top-p and top-k."""
    for row, sequence in zip(logits, sequences, strict=True):
        _penalize(row, sequence)
    logits = restricted(
        logits, [sequence.matcher.mask() if sequence.matcher else None for sequence in sequences]
    )
    temperatures = [1.0 if sequence.params.greedy else sequence.params.temperature for sequence in sequences]
    probabilities = logits.div_(logits.new_tensor(temperatures)[:, None]).softmax(-1)
    for row, sequence in zip(probabilities, sequences, strict=True):
        _truncate(row, sequence.params)
    draws = logits.new_tensor([1 - sequence.random.random() for sequence in sequences])[:, None]
    tokens = _draw(probabilities, draws)

    chosen = zip(tokens[:, 0].tolist(), probabilities.gather(-1, tokens)[:, 0].log().tolist(), strict=True)
    for sequence, row, (token, logprob) in zip(sequences, logits, chosen, strict=True):
        sequence.tokens.append(token)
        sequence.logprobs.append(logprob)
        if sequence.matcher:
            sequence.matcher.advance(token)
        if count := min(sequence.request.top_logprobs_num, len(row)):
            top = row.log_softmax(-1).topk(count)
            pairs = zip(top.values.tolist(), top.indices.tolist(), strict=True)
            sequence.top_logprobs.append([pair for pair in pairs if pair[0] > -torch.inf])


def _draw(probabilities: Tensor, draws: Tensor) -> Tensor:
    """Invert the cumulative sum, first by stretches and then within one. Summing it whole is far slower."""

    def pick(weights: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """The entry at this share of the total, and how far into the entry that is. Shares are in (0, 1]."""
        cumulative = weights.cumsum(-1)
        point = share * cumulative[:, -1:]
        entry = torch.searchsorted(cumulative, point).clamp_(max=weights.shape[1] - 1)
        beyond = (cumulative.gather(-1, entry) - point) / weights.gather(-1, entry)
        return entry, (1 - beyond).clamp_(min=1e-7)

    width = math.gcd(probabilities.shape[1], _STRETCH)
    stretches = probabilities.unflatten(1, (-1, width))
    stretch, share = pick(stretches.sum(-1), draws)
    return stretch * width + pick(stretches.take_along_dim(stretch[:, None], 1)[:, 0], share)[0]


def _penalize(logits: Tensor, sequence: Sequence) -> None:
    """As in SGLang, only generated tokens count, and the scaling comes last."""
    params = sequence.params
    penalties = params.frequency_penalty, params.presence_penalty, params.repetition_penalty
    if penalties == (0, 0, 1) or not sequence.logprobs:
        return
    tokens, counts = torch.tensor(sequence.output, device=logits.device).unique(return_counts=True)
    seen = logits[tokens] - counts * params.frequency_penalty - params.presence_penalty
    logits[tokens] = torch.where(seen < 0, seen * params.repetition_penalty, seen / params.repetition_penalty)


def _truncate(probabilities: Tensor, params: SamplingParams) -> None:
    """Zero what min-p, top-k and top-p rule out. As in SGLang, top-p counts the mass before top-k."""
    if params.min_p:
        probabilities.masked_fill_(probabilities < params.min_p * probabilities.max(), 0)
    count = 1 if params.greedy else params.top_k
    if not 0 < count < len(probabilities):
        if params.top_p == 1:
            return
        count = len(probabilities)
    kept, tokens = probabilities.topk(count)
    kept[kept.cumsum(0) - kept > params.top_p] = 0
    probabilities.zero_()[tokens] = kept


class Stopping:
    def __init__(self, tokenizer: Any, end_tokens: set[int]) -> None:
        self._decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._letter = tokenizer.encode("a", add_special_tokens=False)[-1]
        self._letter_text = self._decode([self._letter])
        self._end_tokens = end_tokens

    def finish_reason(self, sequence: Sequence) -> dict[str, Any] | None:
        params, last = sequence.params, sequence.tokens[-1]
        if sequence.matcher and (error := sequence.matcher.error):
            return {
                "type": "abort",
                "message": f"the grammar cannot be followed: {error}",
                "status_code": 400,
            }
        if not params.ignore_eos and (last in self._end_tokens or last in params.stop_token_ids):
            return {"type": "stop", "matched": last}
        if params.stop:
            # A token holds at least one byte, so this many cover any stop string.
            reach = min(len(sequence.logprobs), 1 + max(len(stop.encode()) for stop in params.stop))
            # After a letter, since SentencePiece drops the space at the beginning of a text.
            tokens = [self._letter, *sequence.tokens[-reach:]]
            tail = self._decode(tokens).removeprefix(self._letter_text)
            if found := [stop for stop in params.stop if stop in tail]:
                return {"type": "stop", "matched": min(found, key=tail.find)}
        if len(sequence.logprobs) >= params.max_new_tokens:
            return {"type": "length"}
        return None
