"""The logprobs of a prompt's own tokens, which take a pass of their own as the cache has no hidden states."""

import itertools
from typing import Any

from arbor.modeling.adapters import Adapter
from arbor.modeling.model import LanguageModel
from arbor.modeling.tensors import send
from arbor.worker.sequence import GenerateRequest

_ROWS_PER_CHUNK = 128


def score_prompt(model: LanguageModel, adapter: Adapter, request: GenerateRequest) -> dict[str, Any]:
    """A prompt's logprobs in SGLang's format: not scaled by temperature, and None for the first token."""
    tokens, start = request.input_ids, request.logprob_start_len
    model.adapter = adapter
    states = model.sequence_states(tokens)

    chosen: list[float | None] = [None]
    tops: list[list[tuple[float, int, None]] | None] = [None]
    for first in range(start, len(tokens) - 1, _ROWS_PER_CHUNK):
        following = send(tokens[first + 1 : first + 1 + _ROWS_PER_CHUNK], model.device)
        logprobs = model.logits(states[first : first + len(following)]).log_softmax(-1)
        chosen += logprobs.gather(-1, following[:, None])[:, 0].tolist()
        top = logprobs.topk(min(request.top_logprobs_num, logprobs.shape[1]))
        rows = zip(top.values.tolist(), top.indices.tolist(), strict=True)
        tops += [list(zip(values, ids, itertools.repeat(None))) for values, ids in rows]
    return {
        "input_token_logprobs": list(zip(chosen, tokens[start:], itertools.repeat(None))),
        "input_top_logprobs": tops,
    }
