"""Starting workers and trainers as forks of a process that has done their imports, which take seconds."""

import json
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from arbor.config.basics import WITHOUT_THE_HUB
from arbor.processes.devices import PROBE_SECONDS, Hardware, Layout, detect_hardware, plan_layout
from arbor.processes.fork_server import PADDING, PADDING_VARIABLE
from arbor.processes.sites import (
    TORCH_ALLOCATOR,
    Here,
    HostAndPort,
    Launch,
    Site,
    Sites,
    computing_site,
    end_of_guard,
    python,
)

if TYPE_CHECKING:  # The config's imports would delay the fork server.
    from arbor.config.server import ServerConfig

# The modules that a fork can run in place of `python -m MODULE`.
_FORKED_MODULES = ("arbor.worker", "arbor.trainer")


class ForkServer:
    def __init__(self) -> None:
        self._requests, theirs = socket.socketpair()
        # Counting GPUs in the usual way starts CUDA's driver, which no fork could then use.
        variables = WITHOUT_THE_HUB | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        self._variables = computing_site({}, is_worker=False).variables(variables)
        with theirs:
            self._process = subprocess.Popen(
                python("arbor.processes.fork_server", PADDING),
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=self._variables | {PADDING_VARIABLE: PADDING},
                start_new_session=True,
            )

    def can_run(self, command: list[str], variables: dict[str, str]) -> bool:
        """torch reads its allocator's settings when it is imported, so a fork can have no others."""
        names = filter(TORCH_ALLOCATOR.fullmatch, variables | self._variables)
        return (
            self._process.poll() is None
            and any(command[:3] == python(module) for module in _FORKED_MODULES)
            and all(variables.get(name) == self._variables.get(name) for name in names)
        )

    def run(
        self, launch: Launch, variables: dict[str, str], ended: Callable[[str], None]
    ) -> Callable[[], None]:
        """As `Site.run`, but raises OSError if the request cannot be made."""
        own, theirs = socket.socketpair()
        has_forked = threading.Event()
        with theirs, launch.open_log() as output:
            socket.send_fds(self._requests, [b"."], [theirs.fileno(), output.fileno()])

        def wait() -> None:
            guard = status = None
            with own, own.makefile("rb") as lines, suppress(OSError, ValueError):
                own.sendall(
                    json.dumps([launch.command, variables, launch.grace, launch.owns]).encode() + b"\n"
                )
                guard = int(lines.readline())
                has_forked.set()
                status = int(lines.readline())
            ended(end_of_guard(guard, status))

        def stop() -> None:
            # A guard takes this for its owner's end. Without one, there is no status to wait for.
            with suppress(OSError):
                own.shutdown(socket.SHUT_WR if has_forked.is_set() else socket.SHUT_RDWR)

        threading.Thread(target=wait, daemon=True).start()
        return stop

    def detect_hardware(self) -> Hardware | None:
        """None if the fork server has failed. It does not say why, but a plain look at the hardware will."""
        assert self._process.stdout
        with self._process.stdout as output, suppress(IndexError, msgspec.DecodeError):
            if select.select([output], [], [], PROBE_SECONDS)[0]:
                return msgspec.json.decode(output.read().splitlines()[-1], type=Hardware)
        return None

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._requests.close()


@dataclass(frozen=True)
class _Forking(Site):
    server: ForkServer
    here: Here

    async def free_address(self) -> HostAndPort:
        return await self.here.free_address()

    def run(self, launch: Launch, ended: Callable[[str], None]) -> Callable[[], None]:
        if self.server.can_run(launch.command, variables := self.here.variables(launch.environment)):
            with suppress(OSError):
                return self.server.run(launch, variables, ended)
        return self.here.run(launch, ended)


class ThisMachine:
    """The server's own machine. On Linux it starts to import torch at once, in the fork server."""

    def __init__(self) -> None:
        # Elsewhere, the system's libraries do not survive a fork.
        self._forks = ForkServer() if sys.platform == "linux" else None

    def take_devices(self, config: "ServerConfig") -> tuple[Layout, Sites]:
        if (forks := self._forks) and (hardware := forks.detect_hardware()):
            layout = plan_layout(config, hardware)
            return layout, layout.local_sites(partial(_Forking, forks))
        self.close()
        layout = plan_layout(config, detect_hardware())
        return layout, layout.local_sites()

    def close(self) -> None:
        if self._forks:
            self._forks.close()
