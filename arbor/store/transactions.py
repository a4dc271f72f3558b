"""Writing to the database whole or not at all."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from arbor.errors import StorageFull

_ROWS_PER_STATEMENT = 32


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


def insert_rows(sql: sqlite3.Connection, statement: str, rows: Sequence[tuple[object, ...]]) -> list[Any]:
    """Run `statement` with many rows in place of its `{}`, and return the rows that it gives.

    `executemany` gives up the GIL for each row, and beside a busy event loop it then waits to get it back.
    """
    returned = []
    for start in range(0, len(rows), _ROWS_PER_STATEMENT):
        some = rows[start : start + _ROWS_PER_STATEMENT]
        places = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
        returned += sql.execute(statement.format(places), [value for row in some for value in row]).fetchall()
    return returned
