"""Whether a server is using a storage, and where it listens. Commands ask this before they import much."""

import fcntl
import socket
from contextlib import suppress
from pathlib import Path

LOCK_FILE, URL_FILE = "lock", "url"


def is_in_use(root: Path) -> bool:
    with suppress(FileNotFoundError), (root / LOCK_FILE).open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def server_url(root: Path) -> str | None:
    """The URL of the server on this machine that is using the storage, if there is one."""
    with suppress(FileNotFoundError):
        host, _, url = (root / URL_FILE).read_text().partition(" ")
        return url if host == socket.gethostname() and is_in_use(root) else None
    return None
