"""A storage folder, held by one server at a time."""

import fcntl
import sqlite3
from contextlib import ExitStack, closing
from pathlib import Path

import psutil

from arbor.config.server import Limits
from arbor.errors import InvalidInput
from arbor.store.database import Database
from arbor.store.files import Files
from arbor.store.folders import Folders

DATABASE_FILE = "arbor.db"

# SQLite's write-ahead log needs shared memory, which these cannot give.
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "fuse.")


class Storage:
    def __init__(self, root: Path, limits: Limits, database: Path | None = None) -> None:
        """With `database`, that file is elsewhere, and the storage has a link to it."""
        try:
            with ExitStack() as opened:
                root.mkdir(mode=0o700, parents=True, exist_ok=True)
                fcntl.flock(opened.enter_context((root / "lock").open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
                _link(root / DATABASE_FILE, database)
                self.database = opened.enter_context(closing(Database(root / DATABASE_FILE, limits)))
                self.folders = Folders(root)
                self.folders.tidy()
                self.files = Files(self.folders)
                self._opened = opened.pop_all()
        except BlockingIOError:
            raise InvalidInput(f"another Arbor server is using the storage {root}") from None
        except (OSError, sqlite3.Error) as error:
            raise InvalidInput(f"the storage {root} cannot be used: {error}") from None

    def close(self) -> None:
        self._opened.close()


def _link(link: Path, database: Path | None) -> None:
    """Never starts an empty database for a storage that has one somewhere."""
    if link.is_symlink() and not link.exists():
        raise InvalidInput(
            f"{link} leads to the storage's database, {link.readlink()}, which is not on this machine"
        )
    if database is None:
        return
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if database.is_relative_to(mount.mountpoint)
    ]
    kind = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    if kind.startswith(_NETWORK_FILE_SYSTEMS) or database.is_relative_to(link.parent):
        raise InvalidInput(
            f"database_path must be on the server's own disk and outside the storage, unlike {database}"
        )
    if database.is_dir():
        raise InvalidInput(f"database_path must name a file, and {database} is a folder")
    if not link.exists():
        database.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        database.touch(mode=0o600)
        link.symlink_to(database)
    elif link.resolve() != database:
        raise InvalidInput(
            f"the storage's database is {link.resolve()}. To use database_path, move it to {database} "
            f"with any -wal file, and see that {link} is gone"
        )
