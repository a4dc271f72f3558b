"""A job's examples as tokens. It has its own copy, so its files may go and a replay reads the same."""

import asyncio
from collections.abc import Iterable
from typing import Self

from msgspec import Raw, Struct, msgpack

from arbor.store.folders import Folders

_FILE = "dataset.msgpack"


class Example(Struct, frozen=True):
    # Each is a prompt and its completion. For DPO, the preferred one and then the other.
    turns: list[tuple[list[int], list[int]]]
    # For DPO, under the weights that the job began with.
    reference_logprobs: list[float] | None = None

    def packed(self) -> Raw:
        return Raw(msgpack.encode(self))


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
