"""A storage folder, held by one server at a time."""

import fcntl
import sqlite3
from pathlib import Path

from arbor.config.server import Limits
from arbor.errors import InvalidInput
from arbor.store.database import Database
from arbor.store.files import Files
from arbor.store.folders import Folders

DATABASE_FILE = "arbor.db"


class Storage:
    def __init__(self, root: Path, limits: Limits) -> None:
        try:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._lock = (root / "lock").open("w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.database = Database(root / DATABASE_FILE, limits)
            self.folders = Folders(root)
            self.folders.tidy()
            self.files = Files(self.folders)
        except BlockingIOError:
            raise InvalidInput(f"another Arbor server is using the storage {root}") from None
        except (OSError, sqlite3.Error) as error:
            raise InvalidInput(f"the storage {root} cannot be used: {error}") from None

    def close(self) -> None:
        self.database.close()
        self._lock.close()
