"""Reading a database's runs without its server, and without changing it."""

import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from arbor.errors import InvalidInput
from arbor.store.folders import Folders
from arbor.store.schema import check_format, migrate


def copy_of_runs(file: Path) -> sqlite3.Connection:
    """An in-memory database of the current format, with only the runs and evaluations of the one in `file`.

    A copy of an older format is migrated by itself, so that listing a storage never upgrades it.
    """
    copy = sqlite3.connect(":memory:")
    try:
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as stored:
            copy.execute(f"PRAGMA user_version = {check_format(stored)}")
            for name, definition in stored.execute("SELECT name, sql FROM sqlite_master WHERE sql NOT NULL"):
                copy.execute(definition)
                for row in stored.execute(f"SELECT * FROM {name}") if name in ("runs", "evaluations") else []:
                    copy.execute(f"INSERT INTO {name} VALUES ({', '.join('?' * len(row))})", row)
    except sqlite3.Error as error:
        raise InvalidInput(f"{file.parent} is not a storage that can be read: {error}") from None
    copy.commit()
    with tempfile.TemporaryDirectory() as scratch:
        (no_files := Folders(Path(scratch))).tidy()
        migrate(copy, no_files)
    return copy
