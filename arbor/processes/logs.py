"""Keeping a folder of logs within a size limit."""

import os
from pathlib import Path

_STANDARD_ERROR = 2
# Arbor's logs are named DATE-TIME-PROCESS-ID.log. Any other file in their folder is the user's.
_LOG_NAMES = "????????-??????-*-??????.log"


def trim_logs(folder: Path, limit: int, in_use: set[Path]) -> None:
    """Shrink the logs to `limit` bytes: cut the start off running processes' logs, and delete old logs."""
    logs = {file: file.stat() for file in folder.glob(_LOG_NAMES)}
    # The server's own stderr counts as a log in use, since `arbor.init` points it at a file in this folder.
    own = os.fstat(_STANDARD_ERROR)
    live = {file for file, status in logs.items() if file in in_use or os.path.samestat(status, own)}
    total = sum(status.st_size for status in logs.values())
    if total <= limit:
        return
    # Logs in use get half the limit between them, which leaves room for the logs of processes that failed.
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
    """Cut a log down to its last `size` bytes. This is done in place, since its process still appends."""
    with file.open("r+b") as log:
        log.seek(-size, os.SEEK_END)
        end = log.read(size)
        log.seek(0)
        log.write(end)
        log.truncate()
