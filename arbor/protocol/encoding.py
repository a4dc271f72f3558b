"""MessagePack, on ZMQ and on disk, for values with arrays and prefix-sharing token lists (`TokenChain`)."""

from collections.abc import Callable
from typing import TypeVar

import numpy as np
from msgspec import Raw, msgpack

from arbor.protocol.tokens import DistinctLinks, TokenChain

T = TypeVar("T")

# MessagePack's extension codes. They are part of the stored format.
_INTS, _FLOATS, _CHAIN = 1, 2, 3
_ARRAY_TYPES = {_INTS: "<i4", _FLOATS: "<f4"}

# One node in a prefix tree of token sequences: its parent's index among the nodes, and its chunk of tokens.
_Link = tuple[int | None, bytes]


def pack(value: object) -> bytes:
    """Encode a value with the token sequences that it holds, writing their shared prefixes only once."""
    distinct = DistinctLinks()
    body = encode(value, distinct.add)
    places = {key: place for place, key in enumerate(distinct.links)}
    links = [
        (places[link.parent.key] if link.parent else None, link.chunk) for link in distinct.links.values()
    ]
    return msgpack.encode((links, Raw(body)))


def unpack(data: bytes | Raw, kind: type[T]) -> T:
    links, body = msgpack.decode(data, type=tuple[list[_Link], Raw])
    chains: list[TokenChain] = []
    for parent, chunk in links:
        chains.append(TokenChain.link(None if parent is None else chains[parent], chunk))
    return decode(body, kind, {chain.key: chain for chain in chains}.__getitem__)


def encode(value: object, keep_chain: Callable[[TokenChain], None]) -> bytes:
    """Encode a value with each token sequence replaced by its hash. `keep_chain` must store the sequences."""

    def extension(part: TokenChain | np.ndarray) -> msgpack.Ext:
        if isinstance(part, TokenChain):
            keep_chain(part)
            return msgpack.Ext(_CHAIN, part.key)
        code = _FLOATS if part.dtype.kind == "f" else _INTS
        return msgpack.Ext(code, np.asarray(part, _ARRAY_TYPES[code]).tobytes())

    return msgpack.encode(value, enc_hook=extension)


def _no_chain(key: bytes) -> TokenChain:
    raise ValueError("the value holds tokens, and must be read with its links")


def decode(data: bytes | Raw, kind: type[T], find_chain: Callable[[bytes], TokenChain] = _no_chain) -> T:
    def extension(code: int, content: memoryview) -> TokenChain | np.ndarray:
        if code == _CHAIN:
            return find_chain(bytes(content))
        return np.frombuffer(content, _ARRAY_TYPES[code]).copy()

    return msgpack.decode(data, type=kind, ext_hook=extension)
