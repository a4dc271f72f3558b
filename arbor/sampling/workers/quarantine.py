"""Finding the one sample that crashes a worker, among all those that were under way when it died."""

import math
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from arbor.processes.waiting import Changes

# How many samples may be under way together, by the number of crashes that they have been through.
_COMPANY = (math.inf, math.inf, 16, 1)
# A sample that has been through this many was alone in the last, and so caused it.
CRASHES_OF_A_CULPRIT = len(_COMPANY)


class Quarantine:
    """Suspects go first, and in ever smaller company, so that no other sample comes under suspicion."""

    def __init__(self) -> None:
        # Both count samples by the company that they may have.
        self._waiting, self._inside = Counter[float](), Counter[float]()
        self._changes = Changes()

    @asynccontextmanager
    async def admitted(self, crashes: int) -> AsyncIterator[None]:
        company = _COMPANY[crashes]
        self._waiting[company] += 1
        try:
            await self._changes.until(lambda: self._may_enter(company))
        finally:
            self._remove(self._waiting, company)
        self._inside[company] += 1
        try:
            yield
        finally:
            self._remove(self._inside, company)

    def _may_enter(self, company: float) -> bool:
        is_next = company == min(self._waiting)
        return is_next and self._inside.keys() <= {company} and self._inside[company] < company

    def _remove(self, samples: Counter[float], company: float) -> None:
        samples[company] -= 1
        if not samples[company]:
            del samples[company]
        if company not in samples or samples[company] == company - 1:
            self._changes.notify()
