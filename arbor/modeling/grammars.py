"""Which tokens a grammar allows. The worker draws from those, and the trainer scores among the same."""

import math
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, lru_cache
from typing import Any

import llguidance
import llguidance.hf
import llguidance.numpy
import numpy as np
import torch
from torch import Tensor

from arbor.errors import InvalidInput
from arbor.modeling.tensors import send

# One bit for each token of the vocabulary, set if the token is allowed.
Mask = bytes


def stack_masks(masks: list[Mask | None], vocabulary: int, device: torch.device) -> Tensor | None:
    """Stack masks as rows of bytes, where None allows every token. Returns None if all are None."""
    if not any(masks):
        return None
    width = math.ceil(vocabulary / 8)
    joined = bytearray().join(mask[:width] if mask else b"\xff" * width for mask in masks)
    return send(np.frombuffer(joined, np.uint8).reshape(-1, width), device)


def apply_masks(logits: Tensor, masks: Tensor | None) -> Tensor:
    """Set to -inf the logits, [rows, vocabulary], of the tokens that each row's bit mask rules out."""
    if masks is None:
        return logits
    bits = 1 << torch.arange(8, dtype=torch.uint8, device=masks.device)
    ruled_out = (masks[..., None] & bits).flatten(1)[:, : logits.shape[1]] == 0
    return logits.masked_fill(ruled_out, -torch.inf)


class Matcher:
    """Follows one completion through its grammar, token by token."""

    def __init__(self, matcher: llguidance.LLMatcher, vocabulary: int) -> None:
        self._matcher, self.vocabulary = matcher, vocabulary

    def mask(self) -> Mask:
        return self._matcher.compute_bitmask()

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    @property
    def error(self) -> str:
        """Why the grammar can no longer be followed, such as a forbidden token. Empty if all is well."""
        return self._matcher.get_error().partition("\n")[0]

    def masks_of(self, completion: Iterable[int]) -> Iterator[Mask | None]:
        """The mask of allowed tokens that each token of a completion was drawn under.

        A sample from before an upgrade of llguidance may have a token that this release does not allow. That
        token is scored without a mask, which shows in the metric `logprob_gap`.
        """
        for token in completion:
            mask = self.mask()
            is_allowed = mask[token // 8] & (1 << (token % 8))
            yield mask if is_allowed and not self.error else None
            self.advance(token)


def next_masks(matchers: list[Matcher | None], device: torch.device) -> Tensor | None:
    """Each matcher's mask for its next token, computed in parallel. None if no row has a grammar."""
    rows = [(matcher._matcher, row) for row, matcher in enumerate(matchers) if matcher]
    if not rows:
        return None
    words = llguidance.numpy.allocate_token_bitmask(len(matchers), next(filter(None, matchers)).vocabulary)
    llguidance.numpy.fill_next_token_bitmask_par(_threads(), rows, words)
    return send(words.view(np.uint8), device)


@cache
def _threads() -> llguidance.LLExecutor:
    return llguidance.LLExecutor()


class Grammars:
    """Compiles grammars for one tokenizer, and caches the latest."""

    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._compiled = lru_cache(maxsize=32)(self._compile)

    def matcher(self, grammar: str) -> Matcher:
        """A matcher at the start of a grammar, which is written in llguidance's dialect of Lark."""
        return Matcher(self._compiled(grammar).deep_copy(), self._tokens.vocab_size)

    def _compile(self, grammar: str) -> llguidance.LLMatcher:
        matcher = llguidance.LLMatcher(self._tokens, llguidance.grammar_from("lark", grammar), log_level=0)
        if matcher.is_error():
            raise InvalidInput(f"the grammar cannot be used: {matcher.get_error()}")
        return matcher

    @cached_property
    def _tokens(self) -> llguidance.LLTokenizer:
        return llguidance.hf.from_tokenizer(
            self._tokenizer, n_vocab=max(self._vocabulary, len(self._tokenizer))
        )
