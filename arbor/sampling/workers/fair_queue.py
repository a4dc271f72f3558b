"""Sharing the workers fairly among users, and among each user's runs.

The server decides which samples the workers hold, and tells them by a priority which to work on first.
A caller with few samples under way goes ahead of a caller with many.
"""

import asyncio
import bisect
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

# A caller may have this many samples running even when the workers are full, so that none is shut out.
_ALWAYS_ADMITTED = 8


class Caller(NamedTuple):
    user: str | None
    # The name of one of the user's queues, such as a run's id. A user's queues share the workers fairly.
    line: str


class FairQueue:
    def __init__(self, slots: int) -> None:
        self._free = slots
        self._waiting: dict[Caller, deque[asyncio.Future[int]]] = {}
        # The queue positions of each user's running samples, sorted. Workers serve the lowest position first.
        self._by_user: dict[str | None, list[int]] = {}
        self._by_caller: dict[Caller, list[int]] = {}
        self._last_place = 0

    @asynccontextmanager
    async def turn(self, caller: Caller) -> AsyncIterator[int]:
        """Wait until the workers have room for the caller's sample. Yields its priority; higher is first."""
        admitted: asyncio.Future[int] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(caller, deque()).append(admitted)
        self._admit()
        try:
            yield -await admitted
        finally:
            admitted.cancel()
            if not admitted.cancelled():
                self._leave(caller, admitted.result())

    def _admit(self) -> None:
        while allowed := [caller for caller in self._waiting if self._has_room_for(caller)]:
            caller = min(allowed, key=self._under_way)
            admitted = self._waiting[caller].popleft()
            if not self._waiting[caller]:
                del self._waiting[caller]
            if not admitted.cancelled():
                admitted.set_result(self._enter(caller))

    def _has_room_for(self, caller: Caller) -> bool:
        return self._free > 0 or len(self._by_caller.get(caller, ())) < _ALWAYS_ADMITTED

    def _under_way(self, caller: Caller) -> tuple[int, int]:
        return len(self._by_user.get(caller.user, ())), len(self._by_caller.get(caller, ()))

    def _enter(self, caller: Caller) -> int:
        """Give a new sample a queue position: a caller's nth goes just before the busiest caller's nth.

        If A has the positions 2, 4 and 6, then B's samples get 1, 3 and 5, and any more go behind them all.
        """
        own, of_user = self._by_caller.setdefault(caller, []), self._by_user.setdefault(caller.user, [])
        busiest_user = max(self._by_user.values(), key=len)
        busiest_line = max(
            (each for other, each in self._by_caller.items() if other.user == caller.user), key=len
        )
        self._last_place += 2
        place = self._last_place
        for rival, nth in ((busiest_user, len(of_user)), (busiest_line, len(own))):
            if nth < len(rival):
                place = min(place, rival[nth] - 1)
        if own:  # A sample never overtakes its caller's earlier samples, which could then wait for ever.
            place = max(place, own[-1])
        own.append(place)
        bisect.insort(of_user, place)
        self._free -= 1
        return place

    def _leave(self, caller: Caller, place: int) -> None:
        self._by_caller[caller].remove(place)
        self._by_user[caller.user].remove(place)
        if not self._by_caller[caller]:
            del self._by_caller[caller]
        if not self._by_user[caller.user]:
            del self._by_user[caller.user]
        self._free += 1
        self._admit()
