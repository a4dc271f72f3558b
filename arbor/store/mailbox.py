"""Replies that wait on disk to be fetched, so that a restart of the server does not lose them."""

import hashlib
import os
import secrets
import time
from contextlib import suppress
from pathlib import Path

# How long a stored reply is kept if nobody fetches it.
_UNREAD_SECONDS = 600
# How long a fetched reply stays, in case the client repeats the fetch.
_READ_SECONDS = 60


class Mailbox:
    """Stores replies as files until they are fetched. That is soon, so its (blocking) methods skip fsync."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def put(self, user: str | None, reply: bytes) -> str:
        """Store a reply, and return the ticket with which the same user can `get` it."""
        self._folder.mkdir(exist_ok=True)
        ticket = secrets.token_hex(16)
        self._file(user, ticket).write_bytes(reply)
        return ticket

    def get(self, user: str | None, ticket: str) -> bytes | None:
        file = self._file(user, ticket)
        with suppress(FileNotFoundError):
            # Backdate the file, so that `expire` deletes it `_READ_SECONDS` from now.
            aged = time.time() - _UNREAD_SECONDS + _READ_SECONDS
            os.utime(file, (aged, aged))
            return file.read_bytes()
        return None

    def expire(self) -> None:
        for file in self._folder.glob("*"):
            if file.stat().st_mtime < time.time() - _UNREAD_SECONDS:
                file.unlink()

    def _file(self, user: str | None, ticket: str) -> Path:
        return self._folder / hashlib.sha256(repr((user, ticket)).encode()).hexdigest()
