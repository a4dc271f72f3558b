"""Published full weights in memory-backed files, to which their version's folder in the storage has links.

When the run stops publishing, the files move into that folder, so no other code needs to know of them.
"""

import fcntl
import logging
import os
import shutil
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import psutil

from arbor.store.folders import Folders

log = logging.getLogger(__name__)

SHARED_MEMORY = Path("/dev/shm")
_PREFIX, _STORAGE_LINK = "arbor-weights-", "storage"


class MemoryFolder:
    """A private folder in shared memory. It is locked while its server lives, and links to its storage."""

    def __init__(self, root: Path) -> None:
        """Raises BlockingIOError if a living server has the folder."""
        self._root, self.weights = root, root / "weights"
        # The folder in the storage that has links to these files, if any.
        self.version: Path | None = None
        self._lock = os.open(root, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.unlock()
            raise

    @classmethod
    def create(cls, folders: Folders, size: int) -> Self | None:
        """Make a folder in shared memory for `size` bytes of weights. None if memory is too tight."""
        with suppress(OSError), ExitStack() as undo:
            if min(shutil.disk_usage(SHARED_MEMORY).free, psutil.virtual_memory().available // 2) >= 2 * size:
                folder = cls(Path(tempfile.mkdtemp(prefix=_PREFIX, dir=SHARED_MEMORY)))
                undo.callback(folder.delete)
                (folder._root / _STORAGE_LINK).symlink_to(folders.root.resolve())
                folder.weights.mkdir()
                undo.pop_all()
                return folder
        return None

    def link_from(self, staging: Path, version: Path) -> None:
        """Fill a folder with links to the files. It is about to be renamed to `version`."""
        for file in self.weights.iterdir():
            (staging / file.name).symlink_to(file)
        self.version = version

    @property
    def is_whole(self) -> bool:
        """Whether the folder is still there. systemd empties shared memory when its user logs out."""
        return os.fstat(self._lock).st_nlink > 0 and self.weights.is_dir()

    def unlock(self) -> None:
        os.close(self._lock)

    def delete(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)
        self.unlock()


def move_to_disk(folders: Folders, version: Path) -> bool:
    """Returns whether the version no longer needs its files in memory."""
    for file in filter(Path.is_symlink, list(version.glob("*"))):
        copy = folders.scratch()
        try:
            # A reboot empties shared memory, and any account could then make a file of the same name.
            if not file.exists() or file.stat().st_uid != os.getuid():
                log.warning("The weights of %s were in memory, and are gone from it", version)
                shutil.rmtree(version)
                break
            shutil.copyfile(file, copy)
            copy.replace(file)
        except OSError as error:
            copy.unlink(missing_ok=True)
            log.warning("The weights of %s stay in memory until the server next starts: %s", version, error)
            return False
    return True


def tidy(folders: Folders) -> None:
    """Free the memory that killed servers left for this storage, or for one since moved or deleted."""
    moved = [move_to_disk(folders, version) for version in folders.all_versions()]
    if not all(moved):
        return
    for root in SHARED_MEMORY.glob(f"{_PREFIX}*/"):
        storage = root / _STORAGE_LINK
        with suppress(OSError):
            is_left_over = not (storage / "runs").exists() or storage.samefile(folders.root)
            if root.lstat().st_uid == os.getuid() and storage.is_symlink() and is_left_over:
                MemoryFolder(root).delete()
