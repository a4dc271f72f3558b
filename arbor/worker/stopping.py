"""Decides when a sequence is finished: at a stop token, a stop string, its length limit or an error."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from arbor.worker.sampling import Drawn
from arbor.worker.sequence import MAX_BATCH, Sequence


class Stopping:
    def __init__(self, tokenizer: Any, end_tokens: set[int], vocabulary: int) -> None:
        self._decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        self._letter = tokenizer.encode("a", add_special_tokens=False)[-1]
        self._letter_text = self._decode([self._letter])
        self._end_tokens = end_tokens
        self._ends_some_sequence = np.zeros(vocabulary, np.bool_)
        self._tokens_until_check = np.zeros(MAX_BATCH, np.int64)
        self._text_of_token = cache(lambda token: self._text_of([token]))

    def begin(self, sequence: Sequence) -> None:
        """Record the stop tokens of a sequence that starts running, and have its first token checked."""
        self._tokens_until_check[sequence.lane] = 1
        ends = [*self._end_tokens, *sequence.params.stop_token_ids]
        self._ends_some_sequence[[end for end in ends if 0 <= end < len(self._ends_some_sequence)]] = True

    def to_check(self, sequences: list[Sequence], drawn: Drawn) -> Iterator[Sequence]:
        """The sequences that may have finished or must be streamed. Skipping the rest saves Python's time."""
        waits = self._tokens_until_check
        waits[drawn.lanes] -= 1
        due = (
            (waits[drawn.lanes] == 0) | self._ends_some_sequence[drawn.tokens] | ~np.isfinite(drawn.logprobs)
        )
        for each in (sequences[row] for row in np.flatnonzero(due)):
            is_watched = each.matcher or each.listen or each.params.stop
            waits[each.lane] = 1 if is_watched else each.params.max_new_tokens - len(each.logprobs)
            yield each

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
        if any(self._may_complete(stop, last) for stop in params.stop):
            # Every token has at least one byte, so a stop string of n bytes lies within the last n tokens.
            reach = min(len(sequence.logprobs), 1 + max(len(stop.encode()) for stop in params.stop))
            tail = self._text_of(sequence.tokens[-reach:].tolist())
            if found := [stop for stop in params.stop if stop in tail]:
                return {"type": "stop", "matched": min(found, key=tail.find)}
        if len(sequence.logprobs) >= params.max_new_tokens:
            return {"type": "length"}
        return None

    def _may_complete(self, stop: str, token: int) -> bool:
        """Whether a token might end a stop string. One with a partial character (U+FFFD) always might."""
        text = self._text_of_token(token)
        return stop[-1:] in text or "\ufffd" in text

    def _text_of(self, tokens: list[int]) -> str:
        """Decode tokens behind a dummy letter, since SentencePiece drops a space at the start of a text."""
        text: str = self._decode([self._letter, *tokens])
        return text.removeprefix(self._letter_text)
