"""A job's own copy of its examples, as tokens. A replay reads the same even if the files are deleted."""

import asyncio
from collections.abc import Iterable
from typing import Self

from msgspec import Raw, Struct, msgpack

from arbor.algorithms.finetuning import Example
from arbor.store.folders import Folders

_FILE = "dataset.msgpack"


def pack(example: Example) -> Raw:
    return Raw(msgpack.encode(example))


def unpack(examples: Iterable[Raw]) -> list[Example]:
    return [msgpack.decode(example, type=Example) for example in examples]


class Dataset(Struct, frozen=True):
    """Examples stay packed until they are used, which takes a tenth of the memory."""

    training: list[Raw]
    validation: list[Raw]

    @classmethod
    async def read(cls, run_id: str, folders: Folders) -> Self:
        return msgpack.decode(await asyncio.to_thread((folders.dataset(run_id) / _FILE).read_bytes), type=cls)

    async def write(self, run_id: str, folders: Folders) -> None:
        async with folders.writing(folders.dataset(run_id), sync=True) as staging:
            await asyncio.to_thread((staging / _FILE).write_bytes, msgpack.encode(self))
