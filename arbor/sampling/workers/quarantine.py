"""Finding the one sample that crashes a worker, among all those that were under way when it died."""

import math
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from arbor.processes.waiting import Changes

# How many samples may run at once, indexed by the number of worker crashes that they have been through.
_LIMIT_BY_CRASHES = (math.inf, math.inf, 16, 1)
# A sample that has been through this many worker crashes ran alone in the last crash, and so caused it.
CRASHES_OF_A_CULPRIT = len(_LIMIT_BY_CRASHES)


class Quarantine:
    """Finds the sample that crashes workers by retrying suspects in ever smaller batches, as others wait."""

    def __init__(self) -> None:
        # Counts of waiting and of running samples, keyed by their concurrency limit, which crashes lower.
        self._waiting, self._inside = Counter[float](), Counter[float]()
        self._changes = Changes()

    @asynccontextmanager
    async def admitted(self, crashes: int) -> AsyncIterator[None]:
        limit = _LIMIT_BY_CRASHES[crashes]
        self._waiting[limit] += 1
        try:
            await self._changes.until(lambda: self._may_enter(limit))
        finally:
            self._remove(self._waiting, limit)
        self._inside[limit] += 1
        try:
            yield
        finally:
            self._remove(self._inside, limit)

    def _may_enter(self, limit: float) -> bool:
        is_next = limit == min(self._waiting)
        return is_next and self._inside.keys() <= {limit} and self._inside[limit] < limit

    def _remove(self, samples: Counter[float], limit: float) -> None:
        samples[limit] -= 1
        if not samples[limit]:
            del samples[limit]
        if limit not in samples or samples[limit] == limit - 1:
            self._changes.notify()
