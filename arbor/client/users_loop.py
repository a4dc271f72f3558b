"""A separate event loop for users' coroutines, which can be abandoned if one of them blocks it."""

import asyncio
import os
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

from arbor.client.threads import new_event_loop
from arbor.client.watchdog import interrupt_sqlite

T = TypeVar("T")

_POLL_SECONDS, _ANSWER_SECONDS = 0.1, 0.5


class _UsersLoop:
    def __init__(self) -> None:
        self.loop = new_event_loop()
        # A test coroutine that the event loop did not finish in time. Until it does, the loop is blocked.
        self._overdue: Future[None] | None = None
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        while True:
            # A user's coroutine that raises one of these stops the event loop, so start the loop again.
            with suppress(SystemExit, KeyboardInterrupt):
                self.loop.run_forever()

    @property
    def is_blocked(self) -> bool:
        return bool(self._overdue and not self._overdue.done())

    async def wait_for_clean_up(self) -> None:
        """Give a coroutine that was just cancelled time to clean up, and note if it blocks the loop."""
        answer = asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01), self.loop)
        await asyncio.wait([asyncio.wrap_future(answer)], timeout=_ANSWER_SECONDS)
        self._overdue = None if answer.done() else answer


# The loop outlives a call of `train`, since an agent's HTTP clients stay bound to their first loop.
_loops: list[_UsersLoop] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_loops.clear)


def _working_loop() -> _UsersLoop:
    if _loops and _loops[0].is_blocked:
        _loops.clear()
        interrupt_sqlite()
    if not _loops:
        _loops.append(_UsersLoop())
    return _loops[0]


async def on_users_loop(awaitable: Awaitable[T], timeout: float | None = None) -> T:
    """Await a user's coroutine on the users' loop. The timeout counts from when it begins to run."""
    while True:
        users, outcome = _working_loop(), Future[T]()
        task = asyncio.run_coroutine_threadsafe(_settle(outcome, awaitable), users.loop)
        result = asyncio.wrap_future(outcome)
        try:
            while not (outcome.running() or outcome.done()) and users is _working_loop():
                await asyncio.wait([result], timeout=min(_POLL_SECONDS, timeout or _POLL_SECONDS))
            if not outcome.cancel():
                return await asyncio.wait_for(result, timeout)
        except (TimeoutError, asyncio.CancelledError):
            result.cancel()
            task.cancel()
            await users.wait_for_clean_up()
            raise


async def _settle(outcome: Future[T], awaitable: Awaitable[T]) -> None:
    """Hand the result over at once. A task's callback would wait for the next coroutine, which may block."""
    if outcome.set_running_or_notify_cancel():
        try:
            outcome.set_result(await awaitable)
        except BaseException as error:
            outcome.set_exception(error)
