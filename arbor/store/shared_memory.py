"""Published full weights in memory-backed files, to which their folder in the storage has links.

The folder's path holds throughout, so nothing else needs to know. When the run stops publishing, the files
move into it.
"""

import hashlib
import logging
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from arbor.store.folders import Folders

log = logging.getLogger(__name__)

SHARED_MEMORY = Path("/dev/shm")


def new_folder(folders: Folders, size: int) -> Path | None:
    """An empty folder, if so many bytes fit with as much to spare."""
    with suppress(OSError):
        if min(shutil.disk_usage(SHARED_MEMORY).free, psutil.virtual_memory().available // 2) >= 2 * size:
            return Path(tempfile.mkdtemp(prefix=_prefix(folders), dir=SHARED_MEMORY))
    return None


def link(memory: Path, folder: Path) -> None:
    for file in memory.iterdir():
        (folder / file.name).symlink_to(file)


def is_linked(memory: Path, folder: Path) -> bool:
    return any(file.is_symlink() and file.readlink().parent == memory for file in folder.iterdir())


def move_to_disk(folders: Folders, version: Path) -> bool:
    """Returns whether the version has no more need of the memory."""
    for file in filter(Path.is_symlink, list(version.glob("*"))):
        copy = folders.scratch()
        try:
            # After a restart of the machine the file is gone, and anyone could make one of its name.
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
    """Move what a killed server left to the disk. The caller must hold the storage's lock."""
    moved = [move_to_disk(folders, version) for version in folders.all_versions()]
    if all(moved):
        for memory in SHARED_MEMORY.glob(f"{_prefix(folders)}*"):
            shutil.rmtree(memory, ignore_errors=True)


def _prefix(folders: Folders) -> str:
    return f"arbor-{hashlib.blake2b(bytes(folders.root.resolve()), digest_size=8).hexdigest()}-"
