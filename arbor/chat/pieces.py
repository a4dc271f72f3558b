"""Tokenising a prompt piece by piece, so that an agent's turn pays only for its new messages.

A tokenizer splits a text at its special tokens before anything else. The pieces between them therefore have
the same tokens alone as in any prompt.
"""

import re
from array import array
from collections.abc import Iterator
from itertools import product

from arbor.chat.vocabulary import Vocabulary

# The characters that each of the cache's two generations holds, for all models together.
_CACHED_CHARACTERS = 2**24
# The memory of a cache entry apart from its text and tokens, in characters.
_ENTRY_SIZE = 128
# The texts around a tag with which a split before it is tested: tags can absorb spaces or join words.
_SURROUNDINGS = list(product(["", "a", "a ", "a\n\n"], ["", "b", " b", "\n\nb"]))

_Key = tuple[object, str]


class _RecentPieces:
    """A cache that drops all that was not used while it last filled. Any thread may use it."""

    def __init__(self) -> None:
        self._new: dict[_Key, bytes] = {}
        self._old: dict[_Key, bytes] = {}
        self._size = 0

    def get(self, key: _Key) -> bytes | None:
        if (tokens := self._new.get(key)) is None and (tokens := self._old.get(key)) is not None:
            self.put(key, tokens)
        return tokens

    def put(self, key: _Key, tokens: bytes) -> None:
        if self._size > _CACHED_CHARACTERS:
            self._new, self._old, self._size = {}, self._new, 0
        self._new[key] = tokens
        self._size += len(key[1]) + _ENTRY_SIZE


_recent = _RecentPieces()


class PieceEncoder:
    def __init__(self, vocabulary: Vocabulary, tags: list[str]) -> None:
        """`tags` are the special tokens that a chat template writes."""
        self._vocabulary, self._identity = vocabulary, object()
        starts = [re.escape(tag) for tag in tags if self._begins_a_piece(tag)]
        self._starts = re.compile("|".join(starts) or "(?!)")

    def encode(self, text: str) -> list[int]:
        """The same tokens as `Vocabulary.encode` gives. Raises if the model lacks one of them."""
        if self._vocabulary.may_be_far_too_long(text):
            return self._vocabulary.require_known(self._vocabulary.encode(text))
        return array("i", b"".join(map(self._packed_tokens, self._pieces(text)))).tolist()

    def _pieces(self, text: str) -> Iterator[str]:
        start = 0
        for tag in self._starts.finditer(text):
            yield text[start : (start := tag.start())]
        yield text[start:]

    def _packed_tokens(self, piece: str) -> bytes:
        if (packed := _recent.get(key := (self._identity, piece))) is None:
            packed = array("i", self._vocabulary.require_known(self._vocabulary.encode(piece))).tobytes()
            _recent.put(key, packed)
        return packed

    def _begins_a_piece(self, tag: str) -> bool:
        encode = self._vocabulary.encode
        return not self._vocabulary.may_overlap(tag) and all(
            encode(before + tag + after) == encode(before) + encode(tag + after)
            for before, after in _SURROUNDINGS
        )
