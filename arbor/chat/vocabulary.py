"""Converting between text and token ids."""

import re
from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any

from arbor.errors import InvalidInput

# Byte-level BPE spells a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
# This many characters at the end of a text are enough to decide how the following text is tokenised.
_CONTEXT_CHARACTERS = 64
# More characters than a token has on average, in any ordinary text.
_CHARACTERS_PER_TOKEN = 16


class Vocabulary:
    def __init__(self, tokenizer: Any, size: int, context_length: int) -> None:
        """`size` is the model's number of embeddings, which may be more or fewer than the tokens."""
        self._tokenizer, self.size, self.context_length = tokenizer, size, context_length
        self.bytes_of = cache(self._bytes_of)
        if tokenizer.is_fast:
            tokenizer.backend_tokenizer.no_truncation()
            tokenizer.backend_tokenizer.no_padding()

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Tokenise a text, but stop beyond twice the context length, since megabytes would take a minute."""
        size = _CHARACTERS_PER_TOKEN * self.context_length
        while True:
            tokens = self._encode(text[:size], add_special_tokens)
            if size >= len(text) or len(tokens) > 2 * self.context_length:
                return tokens
            size *= 2

    def may_be_far_too_long(self, text: str) -> bool:
        return len(text) > _CHARACTERS_PER_TOKEN * self.context_length

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if not self._tokenizer.is_fast:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False))
        # This call skips the tokens' offsets and transformers' wrapping, which together double the time.
        (encoding,) = self._tokenizer.backend_tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)

    def encode_after(self, before: str, text: str) -> list[int]:
        """Tokenise `text` as it follows `before`. Alone, it would get a leading space from SentencePiece."""
        # If a token spans both texts, try again after a NUL character, which never merges with what follows.
        for context in (before[-_CONTEXT_CHARACTERS:], "\0"):
            known, tokens = self.encode(context), self.encode(context + text)
            if tokens[: len(known)] == known:
                return tokens[len(known) :]
        return self.encode(text)

    def require_known(self, tokens: list[int]) -> list[int]:
        if tokens and (min(tokens) < 0 or max(tokens) >= self.size):
            unknown = next(token for token in tokens if not 0 <= token < self.size)
            raise InvalidInput(f"the token id {unknown} is one that the model does not have")
        return tokens

    def text(self, tokens: Iterable[int]) -> str:
        """The exact text that the tokens add to a longer text, with special tokens and any leading space."""
        return b"".join(map(self.bytes_of, map(int, tokens))).decode(errors="replace")

    def has_prefix_space(self, token: int) -> bool:
        """Whether the token's leading space is dropped at the start of a text, as in SentencePiece."""
        return self.bytes_of(token).startswith(b" ") and not self._decode([token]).startswith(" ")

    def _bytes_of(self, token: int) -> bytes:
        # The token is decoded after a letter, since a decoder may drop the space that begins a text.
        text = self._decode([self._letter, token]).removeprefix(self._decode([self._letter]))
        if "\ufffd" not in text:
            return text.encode()
        # The token is only part of a character, so its bytes are read from its spelling in the vocabulary.
        piece = self._tokenizer.convert_ids_to_tokens(token)
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return bytes(_BYTE_OF[each] for each in piece) if set(piece) <= _BYTE_OF.keys() else text.encode()

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    @cached_property
    def _letter(self) -> int:
        return self.encode("a")[-1]

    def split_at_tags(self, text: str) -> list[str | int]:
        """Split a text into plain strings and the ids of the tags, such as <think>, that are tokens."""
        tags = self.tags_named_in(text)
        pieces = re.split(f"({'|'.join(map(re.escape, tags))})", text) if tags else [text]
        return [self._tags.get(piece, piece) for piece in pieces if piece]

    def tags_in(self, text: str) -> list[int]:
        return [piece for piece in self.split_at_tags(text) if isinstance(piece, int)]

    def may_overlap(self, tag: str) -> bool:
        """Whether another added token could begin before the tag, and take in some of it."""
        added = (token.content for token in self._tokenizer.added_tokens_decoder.values())
        ends = (text[start:] for text in added if tag[0] in text[1:] for start in range(1, len(text)))
        return any(end.startswith(tag) or tag.startswith(end) for end in ends)

    def tags_named_in(self, text: str) -> list[str]:
        """The tags that are tokens and occur in the text, longest first."""
        return sorted((tag for tag in self._tags if tag in text), key=len, reverse=True)

    @cached_property
    def special_tokens(self) -> frozenset[int]:
        added = self._tokenizer.added_tokens_decoder
        return frozenset(number for number, token in added.items() if token.special)

    @cached_property
    def _tags(self) -> dict[str, int]:
        """The id of each token that llguidance treats as special, including added tags such as <think>."""
        return {
            token.content: number
            for number, token in self._tokenizer.added_tokens_decoder.items()
            if token.special or re.fullmatch("<.*>", token.content)
        }
