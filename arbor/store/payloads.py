"""Large values, such as a group's tokens, stored in files whose names the database's rows hold.

Unlike a row, a file can be written and read off the event loop, and deleting it frees disk space. It is
synced before its row is committed, and deleted after its row is.
"""

import asyncio
import uuid
from collections.abc import AsyncIterator, Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from arbor.errors import as_arbor_error
from arbor.protocol.encoding import pack, unpack
from arbor.store.folders import Folders

T = TypeVar("T")


class Payload(Struct, frozen=True):
    name: str
    size: int


class Payloads:
    def __init__(self, folders: Folders) -> None:
        self._folders = folders
        self._deleter = ThreadPoolExecutor(1)
        self._dropped: list[Path] = []

    def write(self, run_id: str, value: object) -> Payload:
        """Write a value to a new synced file. It blocks."""
        content, file = pack(value), self._folders.payloads(run_id) / uuid.uuid4().hex
        try:
            self._folders.require_room(len(content))
            self._folders.write_synced(file, content)
        except OSError as error:
            _delete([file])
            raise as_arbor_error(error) from None
        return Payload(file.name, len(content))

    def read(self, run_id: str, name: str, kind: type[T]) -> T:
        return unpack((self._folders.payloads(run_id) / name).read_bytes(), kind)

    @asynccontextmanager
    async def writing(self, run_id: str, value: object) -> AsyncIterator[Payload]:
        """Write a payload for a block that commits its row. If the block raises, the file is deleted."""
        payload = await asyncio.to_thread(self.write, run_id, value)
        try:
            yield payload
        except BaseException:
            self._deleter.submit(_delete, [self._folders.payloads(run_id) / payload.name])
            raise

    @contextmanager
    def dropping(self) -> Iterator[None]:
        """Wraps a transaction: files that are dropped in the block are deleted only if the block succeeds."""
        self._dropped = []
        yield
        if self._dropped:
            self._deleter.submit(_delete, self._dropped)

    def drop(self, run_id: str, names: Iterable[str | None]) -> None:
        self._dropped += [self._folders.payloads(run_id) / name for name in names if name]

    def tidy(self, run_id: str, named: Container[str]) -> None:
        """Delete the files that a crash has left without a row."""
        _delete([file for file in self._folders.payloads(run_id).glob("*") if file.name not in named])

    def close(self) -> None:
        self._deleter.shutdown()


def _delete(files: list[Path]) -> None:
    for file in files:
        file.unlink(missing_ok=True)
