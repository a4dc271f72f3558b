"""Starting a child process at a "site": this machine, or one that Ray has chosen."""

import contextlib
import errno
import itertools
import os
import re
import resource
import secrets
import signal
import socket
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from arbor.config.basics import WITHOUT_THE_HUB
from arbor.processes.guard import STOP

LOOPBACK = "127.0.0.1"
LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"

ALLOCATOR_SETTINGS = {
    # Without these thresholds, glibc returns each large tensor to the kernel and must fault it in again.
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    # glibc's caches of small blocks keep the gaps between aligned tensors from merging, and the heap
    # then grows by gigabytes.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}
# Idle OpenMP threads spin for milliseconds by default. This shorter spin still spans the gaps within a
# forward pass, but soon frees the cores when a worker and the trainer share them.
_SHORT_SPIN = {"GOMP_SPINCOUNT": "10000"}
# By default MPS lets a process take 1.7 times the recommended memory, and the machine then swaps.
_MPS_LIMITS = {"PYTORCH_MPS_HIGH_WATERMARK_RATIO": "1.0", "PYTORCH_MPS_LOW_WATERMARK_RATIO": "0.8"}
# PYTHONSAFEPATH keeps a user's own arbor.py or random.py from shadowing the real ones.
_PYTHON_SETTINGS = {"PYTHONSAFEPATH": "1", "PYTHONUNBUFFERED": "1"}
# The variables by which torchrun, MPI, Slurm and accelerate give a process its place in their own job.
_OF_ANOTHER_JOB = re.compile(
    r"((LOCAL|GROUP|ROLE|NODE)_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|MPI_LOCAL\w+"
    r"|(TORCHELASTIC|PET|PMIX?|OMPI|MV2|ACCELERATE|FSDP|PARALLELISM_CONFIG)_\w+"
)
TORCH_ALLOCATOR = re.compile(r"PYTORCH_(\w+_)?ALLOC_CONF")

# The exit reason of a child process that got SIGKILL, as when memory runs out. Its log will not say why.
KILLED = "was killed (SIGKILL), perhaps for memory"

HostAndPort = tuple[str, int]


def python(module: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", module, *arguments]


def run_module(
    module: str, *arguments: str, seconds: float | None = None, variables: Mapping[str, str] | None = None
) -> subprocess.CompletedProcess[str]:
    """Run a short piece of work that needs torch, in a process of its own."""
    command = python(module, *arguments)
    environment = {**os.environ, **_PYTHON_SETTINGS, **WITHOUT_THE_HUB, **(variables or {})}
    return subprocess.run(command, capture_output=True, errors="replace", timeout=seconds, env=environment)


def raise_limit_on_open_files() -> None:
    """Every sample in flight is a socket. Children that are started afterwards inherit the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if sys.platform == "linux" else 10240
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, wanted) if hard > 0 else wanted), hard))


# The ports for children. They lie above Ray's and below the kernel's ephemeral ports, which another
# connection could take before the child binds. They are handed out in turn, so no two children share one.
_PORTS = range(20_000, 32_768)
_port_numbers = itertools.count(secrets.randbelow(len(_PORTS)))


def free_port(host: str = LOOPBACK) -> int:
    while True:
        port = _PORTS[next(_port_numbers) % len(_PORTS)]
        try:
            with socket.create_server((host, port)):
                return port
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise


def collectives_on(interface: str) -> dict[str, str]:
    return {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface}


@dataclass(frozen=True)
class Launch:
    command: list[str]
    log: Path
    environment: Mapping[str, str]
    # Seconds between SIGTERM and SIGKILL.
    grace: float
    # A folder that is removed when the child ends.
    owns: str

    def open_log(self) -> BinaryIO:
        self.log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return self.log.open("ab")


class Site(ABC):
    @abstractmethod
    async def free_address(self) -> HostAndPort:
        """A host and an unused port on which the next child process started here can listen."""

    @abstractmethod
    def run(self, launch: Launch, ended: Callable[[str], None]) -> Callable[[], None]:
        """Start a command and return a function to stop it. `ended` is called once, with the exit reason."""


@dataclass(frozen=True)
class Here(Site):
    # Environment variables that limit the child processes to their share of this machine's GPUs and cores.
    # A variable whose value is None is not inherited.
    environment: Mapping[str, str | None] = field(default_factory=dict)

    async def free_address(self) -> HostAndPort:
        return LOOPBACK, free_port()

    def variables(self, own: Mapping[str, str]) -> dict[str, str]:
        """The whole environment of a child that has these variables of its own."""
        variables = {**os.environ, **_PYTHON_SETTINGS, **self.environment, **own}
        return {name: value for name, value in variables.items() if value is not None}

    def run(self, launch: Launch, ended: Callable[[str], None]) -> Callable[[], None]:
        try:
            with launch.open_log() as output:
                guard = subprocess.Popen(
                    python("arbor.processes.guard", str(launch.grace), launch.owns, *launch.command),
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                    env=self.variables(launch.environment),
                    start_new_session=True,
                )
        except OSError as error:
            ended(f"cannot be started: {error}")
            return lambda: None
        threading.Thread(target=lambda: ended(_wait_for(guard)), daemon=True).start()
        return lambda: guard.send_signal(STOP)


def computing_site(share: Mapping[str, str], is_worker: bool) -> Here:
    """The site of a worker or a trainer: its `share` of this machine, and no variable that would break it."""
    # A rank that inherited another job's variables would wait for that job's peers.
    changes: dict[str, str | None] = dict.fromkeys(filter(_OF_ANOTHER_JOB.fullmatch, os.environ))
    if is_worker:
        # SGLang's memory saver refuses expandable segments, and in containers CUDA IPC fails with them.
        for name in filter(TORCH_ALLOCATOR.fullmatch, os.environ):
            kept = [each for each in os.environ[name].split(",") if "expandable_segments" not in each]
            changes[name] = ",".join(kept) or None
    settings = ALLOCATOR_SETTINGS | _SHORT_SPIN | _MPS_LIMITS
    defaults = {name: value for name, value in settings.items() if name not in os.environ}
    return Here({**defaults, **changes, **share})


def _wait_for(guard: subprocess.Popen[bytes]) -> str:
    code = guard.wait()
    assert guard.stdin
    guard.stdin.close()
    return end_of_guard(guard.pid, code)


def end_of_guard(pid: int | None, code: int | None) -> str:
    """The exit reason for a guard's status. A guard that was killed may have none."""
    # Kill the guard process's whole group, in case the guard died or missed some of its descendants.
    if pid:
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
    if code is None:
        return KILLED
    number = -code if code < 0 else code - 128
    if 0 < number <= signal.SIGTERM:
        return KILLED if number == signal.SIGKILL else f"was killed ({signal.Signals(number).name})"
    return f"exited with status {code}"


HERE = Here()


@dataclass(frozen=True)
class Sites:
    workers: list[Site]
    # The machines that the trainer's ranks run on, each as an object that starts processes there.
    trainer: list[Site]
    # The server's address, if workers or ranks are on other machines.
    server: str | None = None
