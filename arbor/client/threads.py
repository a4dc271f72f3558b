"""Mixing coroutines and blocking code so that Ctrl-C stops both at once."""

import asyncio
import contextvars
import queue
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

from arbor.client.watchdog import Watchdog

T = TypeVar("T")

_CLEAN_UP_SECONDS, _SIGNAL_SECONDS = 1, 0.2


class _DaemonThreads(ThreadPoolExecutor):
    """Runs each call in a daemon thread, so one that hangs blocks neither other calls nor Python's exit."""

    def submit(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future = Future[T]()
        _start_daemon(partial(_settle, future, partial(function, *args, **kwargs)))
        return future


class Foreground:
    """Runs a coroutine in a thread of its own, which works in a notebook too, where a loop runs already."""

    def __init__(self) -> None:
        self._jobs = queue.SimpleQueue[Callable[[], object]]()
        self._watchdog: Watchdog | None = None
        self._one_at_a_time = asyncio.Lock()

    def run_users_code(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine that calls users' functions, under a watchdog that makes sure Ctrl-C ends them."""
        with Watchdog() if Watchdog.is_possible() else nullcontext() as self._watchdog:
            return self.run(coroutine)

    async def call(self, function: Callable[[], T], timeout: float | None) -> T:
        """Call a user's function, in the main thread if possible. Raises TimeoutError after `timeout`."""
        if not self._watchdog:
            # Only the main thread can be interrupted, so the function runs in a thread that can be abandoned.
            async with self._one_at_a_time, asyncio.timeout(timeout):
                return await asyncio.to_thread(function)
        future, watched = Future[T](), partial(self._watchdog.call, function, timeout)
        self._jobs.put(partial(_settle, future, watched, caught=(Exception, SystemExit)))
        return await asyncio.wrap_future(future)

    def _next_job(self) -> Callable[[], object]:
        """The main thread's next function to call. It waits briefly, since a long wait can miss Ctrl-C."""
        try:
            return self._jobs.get(timeout=_SIGNAL_SECONDS)
        except queue.Empty:
            return lambda: None

    def run(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine to its end. Ctrl-C cancels it, and gives it a moment to clean up."""
        interrupted, result = Future[None](), Future[T]()

        async def until_interrupted() -> T:
            task = asyncio.create_task(coroutine)
            asyncio.wrap_future(interrupted).add_done_callback(lambda _: task.cancel())
            return await task

        result.add_done_callback(lambda _: self._jobs.put(lambda: None))
        thread = _start_daemon(partial(_settle, result, lambda: _on_a_new_loop(until_interrupted())))
        try:
            while not result.done():
                self._next_job()()
        except BaseException:
            interrupted.set_result(None)
            thread.join(_CLEAN_UP_SECONDS)
            raise
        return result.result()


def new_event_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    loop.set_default_executor(_DaemonThreads())
    return loop


def _on_a_new_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=new_event_loop) as runner:
        return runner.run(coroutine, context=contextvars.copy_context())


def _start_daemon(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=contextvars.copy_context().run, args=[function], daemon=True)
    thread.start()
    return thread


def _settle(
    future: Future[T], function: Callable[[], T], caught: tuple[type[BaseException], ...] = (BaseException,)
) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        future.set_result(function())
    except StopIteration as error:  # asyncio's futures cannot hold StopIteration, and would hang.
        future.set_exception(RuntimeError(f"StopIteration: {error}").with_traceback(error.__traceback__))
    except caught as error:
        future.set_exception(error)
