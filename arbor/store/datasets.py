"""A fine-tuning job's own tokenised copy of its examples, so crash recovery needs no uploaded file."""

import asyncio
from collections.abc import Iterable
from typing import Self

from msgspec import Struct, msgpack

from arbor.algorithms.finetuning import Example
from arbor.protocol.encoding import unpack
from arbor.store.folders import Folders

DATASET_FILE = "examples.msgpack"


def unpack_examples(examples: Iterable[bytes]) -> list[Example]:
    return [unpack(example, Example) for example in examples]


class Dataset(Struct, frozen=True):
    """A job's examples. Each stays packed as bytes until it is used, which takes less memory."""

    training: list[bytes]
    validation: list[bytes]

    @classmethod
    async def read(cls, run_id: str, folders: Folders) -> Self:
        file = folders.dataset(run_id) / DATASET_FILE
        return await asyncio.to_thread(lambda: msgpack.decode(file.read_bytes(), type=cls))

    async def write(self, run_id: str, folders: Folders) -> None:
        async with folders.writing(folders.dataset(run_id), sync=True) as staging:
            await asyncio.to_thread(lambda: (staging / DATASET_FILE).write_bytes(msgpack.encode(self)))
