"""The disk space that each run takes. Sizes are cached, as clients poll and runs have thousands of files."""

import asyncio
import time
from dataclasses import dataclass

from arbor.store.folders import Folders, size_on_disk
from arbor.store.records import RunRecord

# A run's measured size stays cached for this many times as long as the measurement took.
_REUSE_FACTOR = 100
# When runs are listed, an ended run's size stays cached for at least this long.
_ENDED_SECONDS = 60


@dataclass(frozen=True)
class _Measured:
    size: int
    at: float
    seconds: float
    # The run's state and checkpoints when it was measured. If they change, the size is measured again.
    weights: object


class DiskUsage:
    def __init__(self, folders: Folders) -> None:
        self._folders = folders
        self._measured: dict[str, _Measured] = {}

    async def of_run(self, run: RunRecord) -> int:
        return self._recent(run) or await asyncio.to_thread(self._measure, run)

    async def of_runs(self, runs: list[RunRecord]) -> list[int]:
        def size(run: RunRecord) -> int:
            # A run that has only just ended is still deleting files, so its size is not cached for long yet.
            is_settled = time.time() > (run.ended_at or time.time()) + _ENDED_SECONDS
            return self._recent(run, _ENDED_SECONDS if is_settled else 0) or self._measure(run)

        return await asyncio.to_thread(lambda: list(map(size, runs)))

    def forget(self, run_id: str) -> None:
        self._measured.pop(run_id, None)

    def _recent(self, run: RunRecord, seconds: float = 0) -> int | None:
        last = self._measured.get(run.id)
        if not last or last.weights != _weights_of(run):
            return None
        is_fresh = time.monotonic() - last.at < max(seconds, _REUSE_FACTOR * last.seconds)
        return last.size if is_fresh else None

    def _measure(self, run: RunRecord) -> int:
        began = time.thread_time()
        size = size_on_disk(self._folders.run(run.id))
        seconds = time.thread_time() - began
        self._measured[run.id] = _Measured(size, time.monotonic(), seconds, _weights_of(run))
        return size


def _weights_of(run: RunRecord) -> object:
    return run.state, run.checkpoints, run.weights_version is None
