"""Ending a user's function that runs in the main thread, at its timeout or at Ctrl-C.

It runs there so that it can use signals and its own thread's objects, and so it cannot just be abandoned.
"""

import gc
import logging
import math
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self, TypeVar

log = logging.getLogger("arbor")

T = TypeVar("T")

_TICK_SECONDS = 0.2
# If a function still runs this long after its timeout, the whole script is stopped.
_GIVE_UP_SECONDS = 30


class _Overdue(BaseException):
    """Raised in a user's function at its timeout. No `except Exception` there can catch it."""


class Watchdog:
    @staticmethod
    def is_possible() -> bool:
        return threading.current_thread() is threading.main_thread() and hasattr(signal, "setitimer")

    def __init__(self) -> None:
        self._deadline, self._is_calling = math.inf, False
        self._closing = ExitStack()

    def __enter__(self) -> Self:
        # The signal is not SIGALRM, which reward functions use for timeouts of their own.
        before = signal.signal(signal.SIGVTALRM, self._raise_if_overdue)
        self._closing.callback(signal.signal, signal.SIGVTALRM, before or signal.SIG_DFL)
        reaper = self._start_reaper()
        assert reaper.stdout
        thread = threading.Thread(target=self._watch, args=[reaper.stdout.fileno()], daemon=True)
        thread.start()
        self._closing.callback(thread.join)
        self._closing.callback(reaper.kill)
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    def call(self, function: Callable[[], T], timeout: float | None) -> T:
        """Call a function in the main thread. Raises TimeoutError if it ran past its timeout."""
        try:
            try:
                self._deadline, self._is_calling = time.monotonic() + (timeout or math.inf), True
                # Arithmetic such as 9**9**9 lets no other thread run, so the kernel must send the signal.
                signal.setitimer(signal.ITIMER_VIRTUAL, timeout or 0, _TICK_SECONDS)
                return function()
            finally:
                self._deadline = math.inf
        except _Overdue:
            raise TimeoutError from None
        finally:
            self._deadline, self._is_calling = math.inf, False
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)

    def _raise_if_overdue(self, *_: object) -> None:
        if time.monotonic() >= self._deadline:
            raise _Overdue

    def _start_reaper(self) -> subprocess.Popen[bytes]:
        stopping = [each for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP) if _interrupts(each)]
        # A notebook or REPL is killed only at the second Ctrl-C, since it has more to lose than a script.
        presses = 2 if hasattr(sys, "ps1") or "ipykernel" in sys.modules else 1
        command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py")), str(presses)]
        reaper = subprocess.Popen(
            [*command, *(str(each.value) for each in stopping)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        self._closing.enter_context(reaper)
        assert reaper.stdin
        os.set_blocking(reaper.stdin.fileno(), False)
        _wakeups_before.append(signal.set_wakeup_fd(reaper.stdin.fileno(), warn_on_full_buffer=False))
        self._closing.callback(lambda: signal.set_wakeup_fd(_wakeups_before.pop()))
        return reaper

    def _watch(self, from_reaper: int) -> None:
        """Keep signalling the main thread while its function is overdue, until the given pipe closes."""
        main, has_given_up = threading.main_thread().ident, False
        assert main
        while True:
            is_pressed = bool(select.select([from_reaper], [], [], _TICK_SECONDS)[0])
            if is_pressed and not os.read(from_reaper, 1):
                return
            if (late := time.monotonic() - self._deadline) > 0:
                signal.pthread_kill(main, signal.SIGVTALRM)
            if late > _TICK_SECONDS or (is_pressed and self._is_calling):
                interrupt_sqlite()
            if late > _GIVE_UP_SECONDS and not has_given_up:
                log.error("Arbor: a function cannot be stopped at reward_timeout, so the script is stopped")
                signal.pthread_kill(main, signal.SIGINT)
                has_given_up = True


def _interrupts(number: int) -> bool:
    return signal.getsignal(number) is signal.default_int_handler


def interrupt_sqlite() -> None:
    """Interrupt any running SQLite query, since a query ignores signals."""
    if sqlite := sys.modules.get("sqlite3"):
        for each in gc.get_objects():
            if issubclass(type(each), sqlite.Connection):
                with suppress(sqlite.Error):
                    each.interrupt()


# The wakeup descriptors that the active watchdogs have replaced, to be restored when they end.
_wakeups_before: list[int] = []
if hasattr(os, "register_at_fork"):
    # A forked child must not write its signals to the parent's wakeup pipe, where they count as Ctrl-C.
    os.register_at_fork(after_in_child=lambda: _wakeups_before and signal.set_wakeup_fd(-1))
