"""Running coroutines side by side. `asyncio.TaskGroup` would wrap their errors in a group."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


async def gather_or_cancel(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but when one piece of work fails, the others are cancelled and waited for."""
    if len(work := list(work)) == 1:
        return [await work[0]]
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    except BaseException:
        await cancel_all(tasks)
        raise


async def cancel_all(tasks: Iterable[asyncio.Future[Any]]) -> None:
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def unless_interrupted(
    work: Awaitable[T],
    interruption: asyncio.Future[Any],
    error: Callable[[], Exception],
    seconds: float | None = None,
) -> T:
    """Await `work`, but cancel it and raise `error()` once `interruption` is done or `seconds` pass."""

    def interrupt(_: object) -> None:
        with suppress(RuntimeError):  # The work has ended, or is being cancelled already.
            deadline.reschedule(0)

    interruption.add_done_callback(interrupt)
    try:
        async with asyncio.timeout(seconds) as deadline:
            return await work
    except TimeoutError:
        if deadline.expired():
            raise error() from None
        raise
    finally:
        interruption.remove_done_callback(interrupt)


async def in_thread_unless(is_brief: bool, work: Callable[[], T]) -> T:
    """Keep long work off the event loop. Brief work stays on it, since a thread would cost more than that."""
    return work() if is_brief else await asyncio.to_thread(work)
