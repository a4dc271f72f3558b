"""Writing to the database whole or not at all."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager

from arbor.errors import StorageFull


@contextmanager
def transaction(sql: sqlite3.Connection, sync: bool) -> Iterator[None]:
    """An SQLite transaction. It survives a crash of the server, and with `sync` also a power cut."""
    try:
        sql.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
        with sql:
            yield
    except sqlite3.OperationalError as error:
        # SQLite reports an exceeded quota, and a disk that fills while its WAL index grows, as I/O errors.
        if error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
            raise StorageFull(f"the disk is full or failing, so nothing was stored: {error}") from None
        raise
