"""A process that kills its parent script if Ctrl-C has no effect there. It imports nothing of Arbor.

Its standard input gets the number of each signal that the parent receives, even while no Python code can run
there. Its arguments are how many signals to wait for, and which signals count.
"""

import os
import select
import signal
import sys
import time

_GRACE_SECONDS = 4


def main(presses: int, *numbers: int) -> None:
    parent = os.getppid()
    while presses:
        if not (received := os.read(0, 1)):
            return
        if received[0] in numbers:
            presses -= 1
            os.write(1, received)  # Tell the parent's watchdog thread, which may stop the code before a kill.
    deadline = time.monotonic() + _GRACE_SECONDS
    while select.select([0], [], [], max(0, deadline - time.monotonic()))[0]:
        if not os.read(0, 4096):
            return
    if os.getppid() == parent:
        message = (
            "Arbor: your code cannot be interrupted, so the script is killed. Its run can go on by name."
        )
        print(message, file=sys.stderr, flush=True)
        os.kill(parent, signal.SIGKILL)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
