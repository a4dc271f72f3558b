"""Uploaded files. Each is a folder with its content and its record."""

import asyncio
import time
import uuid

import msgspec

from arbor.errors import NotFound, TooLarge
from arbor.store.folders import Folders

_CONTENT, _RECORD = "content", "record.json"


class File(msgspec.Struct, frozen=True):
    # The file's id begins with a timestamp, so ids sort by age.
    id: str
    name: str
    size: int
    created_at: float
    owner: str | None

    def visible_to(self, user: str | None) -> bool:
        return user in (None, self.owner)


class Files:
    def __init__(self, folders: Folders, bytes_per_user: int) -> None:
        self._folders, self._root, self._limit = folders, folders.root / "files", bytes_per_user
        stored = (
            msgspec.json.decode(path.read_bytes(), type=File) for path in self._root.glob(f"*/{_RECORD}")
        )
        self._files = {file.id: file for file in stored}

    def of(self, user: str | None) -> list[File]:
        """The user's files, oldest first."""
        return [file for _, file in sorted(self._files.items()) if file.visible_to(user)]

    def find(self, file_id: str, user: str | None) -> File:
        if not (file := self._files.get(file_id)) or not file.visible_to(user):
            raise NotFound(f"there is no file {file_id!r}")
        return file

    async def add(self, name: str, content: bytes, owner: str | None) -> File:
        self._folders.require_room(len(content))
        if (
            len(content) + sum(file.size for file in self._files.values() if file.owner == owner)
            > self._limit
        ):
            raise TooLarge(
                f"your files may have {self._limit} bytes together (limits.file_bytes); delete some"
            )
        file = File(
            f"file-{time.time_ns():016x}{uuid.uuid4().hex[:8]}", name, len(content), time.time(), owner
        )
        async with self._folders.writing(self._root / file.id, sync=True) as staging:
            await asyncio.to_thread((staging / _CONTENT).write_bytes, content)
            (staging / _RECORD).write_bytes(msgspec.json.encode(file))
        self._files[file.id] = file
        return file

    async def read(self, file: File) -> bytes:
        try:
            return await asyncio.to_thread((self._root / file.id / _CONTENT).read_bytes)
        except FileNotFoundError:
            raise NotFound(f"the file {file.id!r} was deleted") from None

    async def delete(self, file: File) -> None:
        del self._files[file.id]
        await self._folders.remove([self._root / file.id])
