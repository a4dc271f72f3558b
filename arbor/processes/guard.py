"""Runs a command, and sees to it that nothing the command started outlives it or its owner.

The owner holds our standard input open. However the owner ends, even by SIGKILL, that pipe closes.
A living owner sends `STOP` instead. Every rollout of `--agent` starts a guard, so it imports little.
"""

import ctypes
import os
import shutil
import signal
import sys
import threading
from contextlib import suppress
from typing import Any

STOP = signal.SIGUSR1
_PR_SET_CHILD_SUBREAPER = 36
_POLL_SECONDS = 0.01


class Guard:
    def __init__(self) -> None:
        """Call this before starting the command."""
        self._command_ended, self._all_ended = threading.Event(), threading.Event()
        self._exit_code = -signal.SIGKILL.value
        if sys.platform == "linux":
            # Orphaned descendants become our children, even those in sessions of their own.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        # SIGTERM stays blocked, so that a command which signals its whole group (`kill 0`) spares the guard.
        signal.pthread_sigmask(signal.SIG_BLOCK, [STOP, signal.SIGTERM])

    def watch(self, pid: int, grace: float) -> int:
        """Returns the exit status of the command with this process id, as a shell reports it."""
        threading.Thread(target=self._reap, args=[pid], daemon=True).start()
        threading.Thread(target=_stop_when_owner_ends, daemon=True).start()
        signal.sigwait([STOP])

        if not self._command_ended.is_set():
            # Outside Linux, a process is nobody's descendant once its parent has ended, so list them first.
            descendants = _descendants()
            with suppress(OSError):
                os.kill(pid, signal.SIGTERM)
            self._command_ended.wait(grace)
            _kill(descendants)
        # Killing is repeated, since a process may fork before it dies.
        while not self._all_ended.wait(_POLL_SECONDS):
            if not _kill(_descendants()):
                self._all_ended.wait(1)
                break
        return self._exit_code if self._exit_code >= 0 else 128 - self._exit_code

    def _reap(self, command_pid: int) -> None:
        """Wait for every child, adopted ones too, since an unreaped process still looks alive to others."""
        with suppress(ChildProcessError):
            while True:
                pid, status = os.wait()
                if pid == command_pid:
                    self._exit_code = os.waitstatus_to_exitcode(status)
                    self._command_ended.set()
                    os.kill(os.getpid(), STOP)
        self._all_ended.set()


def _spawn(command: list[str]) -> int:
    """Start a command with no input, and with the signals that Python ignores back at their defaults."""
    no_input = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
    ignored = [signal.SIGPIPE, signal.SIGXFSZ]
    return os.posix_spawnp(
        command[0], command, os.environ, file_actions=no_input, setsigmask=[], setsigdef=ignored
    )


def _stop_when_owner_ends() -> None:
    with suppress(OSError):  # A socket is reset if its other end had not read everything.
        os.read(0, 1)
    os.kill(os.getpid(), STOP)


def _descendants() -> list[Any]:
    import psutil

    return psutil.Process().children(recursive=True)


def _kill(processes: list[Any]) -> int:
    """Returns how many processes could be signalled. One of another account, as after `sudo`, cannot."""
    import psutil

    killed = 0
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
            killed += 1
    return killed


if __name__ == "__main__":
    _, grace, owned_folder, *words = sys.argv
    try:
        sys.exit(Guard().watch(_spawn(words), float(grace)))
    except OSError as error:
        print(error, flush=True)
        sys.exit(127)
    finally:
        if owned_folder:
            shutil.rmtree(owned_folder, ignore_errors=True)
