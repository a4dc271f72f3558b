"""Token sequences that hold a common beginning only once.

An agent's every prompt repeats the conversation so far. As plain arrays, its turns would cost the square
of their number.
"""

import hashlib
import struct
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike

Ints = np.ndarray[Any, np.dtype[np.int32]]
Floats = np.ndarray[Any, np.dtype[np.float32]]

# Stored data depends on this chunk size, token type and key size. Big-endian bytes sort as the token ids do.
CHUNK_TOKENS = 128
TOKEN_TYPE = np.dtype(">i4")
KEY_BYTES = 16


def floats(values: ArrayLike) -> Floats:
    return np.asarray(values, np.float32)


def packed(tokens: ArrayLike) -> bytes:
    if isinstance(tokens, list):  # `struct` reads a list in half of numpy's time.
        return struct.pack(f">{len(tokens)}i", *tokens)
    return np.asarray(tokens, TOKEN_TYPE).tobytes()


class TokenChain:
    """An immutable sequence of token ids: the chain before it, and one more chunk.

    Every chunk but the last is full. Like Python's interned strings, equal chains are one object, so
    sequences that begin alike share those links without knowing of each other.
    """

    __slots__ = ("__weakref__", "_length", "chunk", "key", "parent")

    def __init__(self, parent: "TokenChain | None", chunk: bytes, key: bytes) -> None:
        """Call `TokenChain.of` or `.link` instead: they reuse an equal sequence that is in memory."""
        self.parent, self.chunk, self.key = parent, chunk, key
        self._length: int = (len(parent) if parent else 0) + len(chunk) // TOKEN_TYPE.itemsize

    @staticmethod
    def of(tokens: ArrayLike) -> "TokenChain":
        return TokenChain._of_bytes(packed(tokens))

    @staticmethod
    def _of_bytes(data: bytes) -> "TokenChain":
        size = CHUNK_TOKENS * TOKEN_TYPE.itemsize
        chain = TokenChain.link(None, data[:size])
        for start in range(size, len(data), size):
            chain = TokenChain.link(chain, data[start : start + size])
        return chain

    @staticmethod
    def of_text(text: str) -> "TokenChain":
        """Pack text as fake four-byte tokens, padded with spaces, so that texts can share prefixes too."""
        data = text.encode()
        return TokenChain._of_bytes(data + b" " * (-len(data) % TOKEN_TYPE.itemsize))

    def text(self) -> str:
        return b"".join(self.chunks()).decode()

    @staticmethod
    def link(parent: "TokenChain | None", chunk: bytes) -> "TokenChain":
        # Hash the chunk with its parent's key, so that the key identifies the whole sequence up to here.
        key = hashlib.blake2b(chunk, digest_size=KEY_BYTES, key=parent.key if parent else b"").digest()
        return _in_memory.get(key) or _in_memory.setdefault(key, TokenChain(parent, chunk, key))

    @staticmethod
    def in_memory(key: bytes) -> "TokenChain | None":
        return _in_memory.get(key)

    def links(self) -> Iterator["TokenChain"]:
        """Walk this sequence's linked list of token chunks, from the last chunk back to the first."""
        chain: TokenChain | None = self
        while chain is not None:
            yield chain
            chain = chain.parent

    def chunks(self) -> list[bytes]:
        return [link.chunk for link in self.links()][::-1]

    def array(self) -> Ints:
        return np.frombuffer(b"".join(self.chunks()), TOKEN_TYPE).astype(np.int32)

    def __len__(self) -> int:
        return self._length

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TokenChain) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


_in_memory: WeakValueDictionary[bytes, TokenChain] = WeakValueDictionary()


class DistinctLinks:
    """Collects the chunks of several token chains, counting those that they share only once."""

    def __init__(self, chains: Iterable[TokenChain] = ()) -> None:
        # Each distinct chunk of the token sequences by its hash, ordered so that a prefix comes first.
        self.links: dict[bytes, TokenChain] = {}
        self.tokens = 0
        for chain in chains:
            self.add(chain)

    def add(self, chain: TokenChain) -> None:
        new = []
        for link in chain.links():
            if link.key in self.links:
                break
            new.append(link)
            self.tokens += len(link.chunk) // TOKEN_TYPE.itemsize
        self.links.update((link.key, link) for link in reversed(new))


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
