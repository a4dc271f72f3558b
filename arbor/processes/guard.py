"""Runs a command, and sees to it that nothing the command started outlives it or its owner.

The owner holds our standard input open. However the owner ends, even by SIGKILL, that pipe closes.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def main(grace: float, command: list[str]) -> int:
    if sys.platform == "linux":
        # Orphaned descendants become our children, even those in sessions of their own.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    ending = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: ending.set())
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(error, flush=True)
        return 127

    def end_after(wait: Callable[[], object]) -> None:
        wait()
        ending.set()

    for wait in (child.wait, lambda: os.read(0, 1)):
        threading.Thread(target=end_after, args=(wait,), daemon=True).start()
    ending.wait()

    # List descendants before ending the child, since outside Linux its orphans could not be found later.
    descendants = psutil.Process().children(recursive=True)
    child.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(grace)
    while descendants := descendants or psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        child.wait()
        psutil.wait_procs(descendants, timeout=1)
        descendants = []
    code = child.wait()
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    _, grace, owned_folder, *words = sys.argv
    try:
        sys.exit(main(float(grace), words))
    finally:
        if owned_folder:
            shutil.rmtree(owned_folder, ignore_errors=True)
