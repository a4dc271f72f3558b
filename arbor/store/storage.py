"""A storage folder, held by one server at a time."""

import fcntl
import os
import socket
import sqlite3
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import psutil

from arbor.config.server import Limits
from arbor.errors import InvalidInput
from arbor.store import shared_memory
from arbor.store.database import Database, records_in
from arbor.store.files import Files
from arbor.store.folders import Folders
from arbor.store.overview import copy_of_runs
from arbor.store.presence import LOCK_FILE, URL_FILE, server_url
from arbor.store.records import DecodeRecord

DATABASE_FILE = "arbor.db"
_FOLDERS = ("runs", "files", "staging", "logs", "mailbox", "compiled", "hub", "wandb")

# The database must not be on one of these file systems, since SQLite's log needs shared memory.
_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "fuse.")

# How long to wait for a storage's lock, since the server of a killed script takes a moment to stop.
_LOCK_SECONDS = 5


class Storage:
    def __init__(
        self, root: Path, limits: Limits, decode_record: DecodeRecord, database: Path | None = None
    ) -> None:
        """Lock and open a storage. With `database`, the storage has only a link to its database."""
        try:
            with ExitStack() as opened:
                root.mkdir(mode=0o700, parents=True, exist_ok=True)
                _require_no_files_at_risk(root)
                _make_private(root / LOCK_FILE)
                opened.enter_context(_locked(root / LOCK_FILE))
                _make_private(root / URL_FILE)
                (root / URL_FILE).write_text("")
                if database:
                    _link(root / DATABASE_FILE, database)
                if (root / DATABASE_FILE).is_symlink():
                    _make_private(lock := Path(f"{_linked(root / DATABASE_FILE)}.lock"))
                    opened.enter_context(_locked(lock))
                _shut_others_out(root)
                self.folders = Folders(root)
                self.folders.tidy()
                shared_memory.tidy(self.folders)
                self.database = opened.enter_context(
                    closing(Database(root / DATABASE_FILE, self.folders, limits, decode_record))
                )
                self.database.tidy()
                self.files = Files(self.folders, limits.file_bytes)
                self._opened = opened.pop_all()
        except BlockingIOError:
            where = f"; it is at {url}, for --url or arbor.Client" if (url := server_url(root)) else ""
            raise InvalidInput(
                f"another Arbor server is using the storage {root}, or its database{where}"
            ) from None
        except (OSError, sqlite3.Error) as error:
            raise InvalidInput(f"the storage {root} cannot be used: {error}") from None

    def close(self) -> None:
        self._opened.close()

    def announce(self, url: str) -> None:
        """Tell commands on this machine where the storage's server listens."""
        with suppress(OSError):
            (self.folders.root / URL_FILE).write_text(f"{socket.gethostname()} {url}")


def _require_no_files_at_risk(root: Path) -> None:
    """Refuses a folder that is no storage yet, if a server would delete files that are already in it."""
    taken = [root / name for name in ("staging", "mailbox") if any(root.glob(f"{name}/*"))]
    if taken and not os.path.lexists(root / DATABASE_FILE):
        raise InvalidInput(f"a server would empty {taken[0]}; move that folder, or choose another storage")


def _shut_others_out(root: Path) -> None:
    """Make each part of the storage private. The root stays as it is: it may be a team's folder."""
    for name in _FOLDERS:
        (root / name).mkdir(mode=0o700, exist_ok=True)
        _make_private(root / name)
        if not os.access(root / name, os.W_OK | os.X_OK):
            raise PermissionError(f"this account cannot write to {root / name}")
    # SQLite gives a new write-ahead log the mode of its database.
    database = (root / DATABASE_FILE).resolve()
    for file in [database, *filter(Path.exists, (Path(f"{database}-wal"), Path(f"{database}-shm")))]:
        _make_private(file)


def _make_private(path: Path) -> None:
    """Creates an empty file if the path does not exist."""
    if not path.exists():
        path.touch(mode=0o600)
    if (mode := path.stat().st_mode) & 0o077:
        path.chmod(mode & ~0o077)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with path.open("w") as file:
        deadline = time.monotonic() + _LOCK_SECONDS
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)
        yield


def _linked(link: Path) -> Path:
    if not link.exists():
        raise InvalidInput(
            f"{link} leads to the storage's database, {link.readlink()}, which is not on this machine"
        )
    return link.resolve()


def _link(link: Path, database: Path) -> None:
    """Symlink the storage's database file to `database`, unless that would pair it with another storage's."""
    mounts = [
        mount for mount in psutil.disk_partitions(all=True) if database.is_relative_to(mount.mountpoint)
    ]
    kind = max(mounts, key=lambda mount: len(mount.mountpoint)).fstype if mounts else ""
    if kind.startswith(_NETWORK_FILE_SYSTEMS) or database.is_relative_to(link.parent) or database.is_dir():
        raise InvalidInput(
            f"database_path must be a file on the server's own disk, outside the storage: {database}"
        )
    if link.is_symlink() or link.exists():
        if (present := _linked(link)) != database:
            raise InvalidInput(f"the storage's database is {present}, but database_path is {database}")
        return
    has_runs = any(link.parent.glob("runs/*"))
    if has_runs and not database.exists():
        raise InvalidInput(f"the storage has runs, but their database is not at database_path, {database}")
    if not has_runs and database.exists() and records_in(copy_of_runs(database)):
        raise InvalidInput(f"database_path, {database}, has the runs of another storage than {link.parent}")
    database.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    database.touch(mode=0o600)
    link.symlink_to(database)
