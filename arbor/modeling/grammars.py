"""Which tokens a grammar allows. The worker draws from those, and the trainer scores among the same."""

from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from typing import Any

import llguidance
import llguidance.hf
import numpy as np
import torch
from torch import Tensor

from arbor.errors import InvalidInput

# One bit for each token of the vocabulary, set if the token is allowed.
Mask = bytes


def restricted(logits: Tensor, masks: list[Mask | None]) -> Tensor:
    """Logits, [rows, vocabulary], with a mask or None for each row."""
    width = next((len(mask) for mask in masks if mask), 0)
    if not width:
        return logits
    packed = np.frombuffer(b"".join(mask or b"\xff" * width for mask in masks), np.uint8).reshape(-1, width)
    allowed = np.unpackbits(packed, axis=1, count=logits.shape[1], bitorder="little")
    return logits.masked_fill(torch.from_numpy(allowed == 0).to(logits.device), -torch.inf)


class Matcher:
    """One completion's place in its grammar."""

    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def mask(self) -> Mask:
        return self._matcher.compute_bitmask()

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    @property
    def error(self) -> str:
        """Empty unless a token broke the grammar, or the grammar became too costly to follow."""
        return self._matcher.get_error().partition("\n")[0]

    def masks_of(self, completion: Iterable[int]) -> Iterator[Mask | None]:
        """The mask that each token was drawn under.

        A sample from before an upgrade of llguidance may have a token that this release does not allow.
        That token is scored without a mask, which `logprob_gap` then shows.
        """
        for token in completion:
            mask = self.mask()
            yield mask if mask[token // 8] >> token % 8 & 1 and not self.error else None
            self.advance(token)


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._compiled = lru_cache(maxsize=32)(self._compile)

    def matcher(self, grammar: str) -> Matcher:
        """For a grammar in llguidance's dialect of Lark."""
        return Matcher(self._compiled(grammar).deep_copy())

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
