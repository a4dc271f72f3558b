"""Tools for waiting in asyncio without hanging: deadlines, failures that end a wait, and cancellation."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, NoReturn, TypeVar

from arbor.errors import ArborError, DeadlineExceeded, copy_of
from arbor.protocol.gathering import cancel_all, unless_interrupted

log = logging.getLogger(__name__)

T = TypeVar("T")

# A future whose result is the error with which a process or a pool failed. It is pending until then.
Failure = asyncio.Future[ArborError]


async def wait_unless_failed(failure: Failure, work: Awaitable[T], seconds: float, what: str) -> T:
    """Return the result of `work`. Cancel it and raise if `failure` resolves first, or `seconds` pass."""

    def error() -> ArborError:
        if failure.done():
            return copy_of(failure.result())
        return DeadlineExceeded(f"{what} took more than {seconds:g} s")

    return await unless_interrupted(work, failure, error, seconds)


async def race(*work: Awaitable[Any]) -> None:
    """Wait until any awaitable finishes or raises. Then cancel the others, and wait for them to end."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_all(tasks)
    for task in done:
        task.result()


async def raise_on_failure(failure: Failure) -> NoReturn:
    """Wait until `failure` has an error, and raise that error."""
    raise copy_of(await asyncio.shield(failure))


async def uninterrupted(work: Awaitable[T]) -> T:
    """Await `work` to its end even if the caller is cancelled, so that the caller's locks cover all of it."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    finally:
        if not task.done():
            await asyncio.wait([task])


class Changes:
    """Lets tasks wait for a condition on state that plain, synchronous code changes."""

    def __init__(self) -> None:
        self._event: asyncio.Event | None = None

    def notify(self) -> None:
        if self._event:
            self._event.set()
            self._event = None

    async def next(self) -> None:
        self._event = self._event or asyncio.Event()
        await self._event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.next()


class Activity:
    """Tracks whether something, such as a run, is in use, and how long it has been idle."""

    def __init__(self) -> None:
        self._users = 0
        self._last_use = time.monotonic()

    @contextmanager
    def using(self) -> Iterator[None]:
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self._last_use = time.monotonic()

    @property
    def idle_seconds(self) -> float:
        return 0 if self._users else time.monotonic() - self._last_use

    def idle(self, seconds: float = 0) -> bool:
        return not self._users and self.idle_seconds >= seconds


class Cleanups:
    """Runs clean-up tasks in the background. A task's failure is logged, since nobody awaits the task."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.remove(task)
        if not task.cancelled() and task.exception():
            log.warning("Cleaning up failed: %s", task.exception())

    async def finish(self) -> None:
        """Wait for the clean-up tasks that have been started so far."""
        if self._tasks:
            await asyncio.wait(self._tasks)


class Gate:
    """A fair readers-writer lock: `passage()` takes it shared, and `closed()` takes it exclusively."""

    def __init__(self) -> None:
        self._inside = 0
        self._closing = asyncio.Lock()
        self._changes = Changes()

    @asynccontextmanager
    async def passage(self) -> AsyncIterator[None]:
        # Readers queue on the writers' lock, which is first come, first served, so neither side starves.
        async with self._closing:
            self._inside += 1
        try:
            yield
        finally:
            self._inside -= 1
            self._changes.notify()

    @asynccontextmanager
    async def closed(self) -> AsyncIterator[None]:
        async with self._closing:
            await self._changes.until(lambda: not self._inside)
            yield
