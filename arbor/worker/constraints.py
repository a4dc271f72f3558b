"""Holding a sample to a JSON schema, with llguidance."""

import json
from functools import cached_property
from typing import Any

import llguidance
import llguidance.hf
import numpy as np
import torch
from torch import Tensor

from arbor.errors import InvalidInput

# With free whitespace, a weak model can fill its whole budget with it.
_COMPACT: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class Grammar:
    def __init__(self, matcher: llguidance.LLMatcher) -> None:
        self._matcher = matcher

    def restrict(self, logits: Tensor) -> None:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
        logits.masked_fill_(torch.from_numpy(allowed == 0).to(logits.device), -torch.inf)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary

    @cached_property
    def _tokens(self) -> llguidance.LLTokenizer:
        return llguidance.hf.from_tokenizer(
            self._tokenizer, n_vocab=max(self._vocabulary, len(self._tokenizer))
        )

    def for_schema(self, schema: str) -> Grammar:
        grammar = llguidance.LLMatcher.grammar_from_json_schema(json.loads(schema), defaults=_COMPACT)
        matcher = llguidance.LLMatcher(self._tokens, grammar, log_level=0)
        if matcher.is_error():
            raise InvalidInput(f"the JSON schema cannot be used: {matcher.get_error()}")
        return Grammar(matcher)
