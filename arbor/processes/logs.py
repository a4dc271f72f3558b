"""Keeping a folder of logs within a size."""

import os
from pathlib import Path

_STANDARD_ERROR = 2


def trim_logs(folder: Path, limit: int, in_use: set[Path]) -> None:
    """Delete the oldest logs of ended processes. Of a log that is in use, only the older lines go."""
    logs = {file: file.stat() for file in folder.glob("*.log")}
    # A server that `arbor.init` has started writes here too.
    own = os.fstat(_STANDARD_ERROR)
    live = {file for file, status in logs.items() if file in in_use or os.path.samestat(status, own)}
    total = sum(status.st_size for status in logs.values())
    if total <= limit:
        return
    # Together the live logs keep at most half, which leaves room for the last words of those that failed.
    share = limit // (2 * len(live) or 1)
    for file in live:
        if logs[file].st_size > share:
            _keep_end(file, share)
            total -= logs[file].st_size - share
    for file in sorted(logs.keys() - live, key=lambda file: logs[file].st_mtime):
        if total > limit:
            file.unlink()
            total -= logs[file].st_size


def _keep_end(file: Path, size: int) -> None:
    """In place, since its process holds it open. That process appends, so it goes on at the new end."""
    with file.open("r+b") as log:
        log.seek(-size, os.SEEK_END)
        end = log.read(size)
        log.seek(0)
        log.write(end)
        log.truncate()
