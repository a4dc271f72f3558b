"""The Ray actor that holds one share of a cluster's devices, and starts children on them."""

import asyncio
import fcntl
import os
from collections.abc import Callable
from concurrent.futures import Future
from importlib.metadata import version
from pathlib import Path

import psutil
import ray

from arbor.processes.devices import Hardware, detect_hardware
from arbor.processes.sites import LOOPBACK_INTERFACE, Address, Here, Launch, collectives_on, free_port

# Or, as the actor ends, Ray kills the guards before they have ended their descendants.
ACTOR_SETTINGS = {"RAY_kill_child_processes_on_worker_exit": "false"}


class Node:
    """Its children see what it sees: the GPUs and the number of threads that Ray has given it."""

    def __init__(self, has_peers: bool) -> None:
        """`has_peers` says whether its children compute together with those of other machines."""
        self._host = ray.util.get_node_ip_address()
        own = (
            name for name, known in psutil.net_if_addrs().items() if self._host in [a.address for a in known]
        )
        if not has_peers:
            self._here = Here(collectives_on(LOOPBACK_INTERFACE))
        else:
            chosen = collectives_on(interface) if (interface := next(own, None)) else {}
            self._here = Here({name: os.getenv(name, value) for name, value in chosen.items()})
        self._stops: dict[Path, Callable[[], None]] = {}

    async def free_address(self) -> Address:
        return self._host, free_port(self._host)

    async def inspect(self, probe: Path, python: str, arbor_version: str) -> Hardware | str:
        """What it has, or why it will not do. It adds a line to the server's probe, under a lock."""
        if not Path(python).exists() or version("arbor-rl") != arbor_version:
            return f"the machine {self._host} needs the server's {python}, with Arbor {arbor_version}"
        try:
            with probe.open("r+") as file:
                fcntl.lockf(file, fcntl.LOCK_EX)
                file.seek(0, os.SEEK_END)
                file.write(f"{self._host}\n")
        except OSError as error:
            needed = "storage_path must be a folder that every machine shares and can lock files in"
            return f"{needed}, but on {self._host}: {error}"
        return await asyncio.to_thread(detect_hardware)

    async def run(self, launch: Launch) -> str:
        ended = Future[str]()
        self._stops[launch.log] = self._here.run(launch, ended.set_result)
        try:
            return await asyncio.wrap_future(ended)
        finally:
            del self._stops[launch.log]

    async def stop(self, launch_log: Path) -> None:
        if stop := self._stops.get(launch_log):
            stop()
