"""A process that imports torch and transformers once, and forks workers and trainers, which takes no time.

Each request is a socket of its own. The process that is forked for it becomes a guard, whose owner holds the
other end, and forks the command in turn. Both then look as if they had been started in the usual way.
"""

import ctypes
import importlib
import json
import os
import runpy
import shutil
import signal
import socket
import sys
from pathlib import Path

from arbor.processes.garbage import begin_imports
from arbor.processes.guard import Guard

# The server is started with a last argument and a last variable of this size, which its forks overwrite.
PADDING, PADDING_VARIABLE = " " * 4096, "ARBOR_PADDING"
# The place of `arg_start` among the fields of /proc/PID/stat that follow the program's name.
_ARGUMENTS_FIELD = 45


def _report_hardware() -> None:
    """Print what torch can use. A fork looks, since CUDA fails in the forks of a process that has used it."""
    hardware = importlib.import_module("arbor.modeling.hardware")
    if not os.fork():
        try:
            print(json.dumps(hardware.describe()), flush=True)
        finally:
            os._exit(0)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)


def _import_ahead() -> None:
    """Import what the worker needs. The trainer needs little more, and has time while the worker loads."""
    importlib.import_module(entry := "arbor.worker.__main__")
    del sys.modules[entry]  # A fork runs it again as `__main__`.
    importlib.import_module("transformers.models.auto.tokenization_auto")


def _fork_for_a_request() -> list[int]:
    """Returns the request's socket and log, in the fork. The server itself exits when its owner does."""
    owner = socket.socket(fileno=os.dup(0))
    os.wait()  # For the fork that looked at the hardware.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Guards report their own end, so none has to be awaited.
    while descriptors := socket.recv_fds(owner, 1, 2)[1]:
        if not os.fork():
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            owner.close()
            return descriptors
        for each in descriptors:
            os.close(each)
    os._exit(0)


def _become_a_guard(connection: int, log: int) -> list[str]:
    """Returns the command, in the guard's child. The guard tells its owner its id, then the exit status."""
    os.setsid()
    for source, target in ((connection, 0), (log, 1), (log, 2)):
        os.dup2(source, target)
    os.close(connection)
    os.close(log)
    os.write(0, b"%d\n" % os.getpid())
    with open(0, "rb", closefd=False) as owner:
        command, variables, grace, owned_folder = json.loads(owner.readline())
    changed = [f"{name}={value}" for name, value in variables.items() if os.getenv(name) != value]
    os.environ.clear()
    os.environ.update(variables)
    guard = Guard()
    if not (child := os.fork()):
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        _show_in_proc(command, changed)
        return list(command)
    try:
        _show_in_proc([sys.executable, "-m", Guard.__module__, str(grace), owned_folder, *command], changed)
        status = guard.watch(child, grace)
        if owned_folder:
            shutil.rmtree(owned_folder, ignore_errors=True)
        os.write(0, b"%d\n" % status)
    finally:
        os._exit(0)


def _show_in_proc(command: list[str], variables: list[str]) -> None:
    """Overwrite the memory from which `ps` reads a command line, and the padding among the variables."""
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    start, end, _, variables_end = map(int, fields[_ARGUMENTS_FIELD : _ARGUMENTS_FIELD + 4])
    padding = len(f"{PADDING_VARIABLE}={PADDING}\0")
    if start:  # Some sandboxes show no addresses.
        for words, at, size in ((command, start, end - start), (variables, variables_end - padding, padding)):
            ctypes.memmove(at, os.fsencode("\0".join(words))[: size - 1].ljust(size, b"\0"), size)


def _run(command: list[str]) -> None:
    torch = sys.modules["torch"]
    try:
        if torch.cuda.device_count():
            torch.cuda.init()
    except Exception as error:  # Some library has used CUDA while it was imported.
        print(f"Starting afresh, since a fork cannot use the GPU: {error}", flush=True)
        os.execv(command[0], command)
    # OpenMP read this variable when torch was imported.
    if threads := os.getenv("OMP_NUM_THREADS"):
        torch.set_num_threads(int(threads))
    _, _, module, *sys.argv[1:] = command
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    begin_imports()
    _report_hardware()
    _import_ahead()
    _run(_become_a_guard(*_fork_for_a_request()))
