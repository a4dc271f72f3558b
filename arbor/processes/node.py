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

from arbor.processes.devices import CUDA_GPUS, HIP_GPUS, Hardware, detect_hardware, no_usable_gpu
from arbor.processes.sites import (
    LOOPBACK_INTERFACE,
    HostAndPort,
    Launch,
    collectives_on,
    computing_site,
    free_port,
)

# Otherwise, when an actor exits, Ray kills our wrapper processes before they have ended their own children.
ACTOR_SETTINGS = {"RAY_kill_child_processes_on_worker_exit": "false"}


class NodeActor:
    """Starts processes on one Ray node. They get the GPUs and the threads that Ray gave this actor."""

    def __init__(self, ranks: int, has_peers: bool, is_worker: bool) -> None:
        """`ranks` processes share the actor's CPU threads. `has_peers`: they talk to other machines."""
        self._host = ray.util.get_node_ip_address()
        threads = {"OMP_NUM_THREADS": str(max(1, int(os.getenv("OMP_NUM_THREADS", "1")) // ranks))}
        # Ray leaves all of a node's GPUs visible to an actor that has none, or if it is told not to set any.
        self._gpus = sorted(map(str, ray.get_gpu_ids()))
        self._visible = dict.fromkeys([CUDA_GPUS, HIP_GPUS], ",".join(self._gpus))
        network = self._network() if has_peers else collectives_on(LOOPBACK_INTERFACE)
        self._here = computing_site(threads | self._visible | network, is_worker)
        # The function that stops each running child, keyed by the child's log file.
        self._stops: dict[Path, Callable[[], None]] = {}
        # The log files of children whose stop Ray delivered before their start. These never start.
        self._stopped_early: set[Path] = set()

    def _network(self) -> dict[str, str]:
        """Variables that point gloo and NCCL at the cluster's network. By itself gloo may pick loopback."""
        for interface, known in psutil.net_if_addrs().items():
            if self._host in [each.address for each in known]:
                return {name: os.getenv(name, value) for name, value in collectives_on(interface).items()}
        return {}

    async def free_address(self) -> HostAndPort:
        return self._host, free_port(self._host)

    async def inspect(self, probe: Path, python: str, arbor_version: str) -> Hardware | str:
        """This machine's hardware, or why it is unusable. Writing to `probe` tests the shared storage."""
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
        hardware = await asyncio.to_thread(detect_hardware, self._visible)
        if len(hardware.gpus) < len(self._gpus):
            cause = f"torch sees only {len(hardware.gpus)}" if hardware.gpus else no_usable_gpu(hardware)
            return f"Ray gave the GPUs {','.join(self._gpus)} of {self._host}, but there {cause}"
        return hardware

    async def run(self, launch: Launch) -> str:
        if launch.log in self._stopped_early:
            return "was stopped"
        ended = Future[str]()
        self._stops[launch.log] = self._here.run(launch, ended.set_result)
        try:
            return await asyncio.wrap_future(ended)
        finally:
            del self._stops[launch.log]

    async def stop(self, launch_log: Path) -> None:
        if stop := self._stops.get(launch_log):
            stop()
        else:
            self._stopped_early.add(launch_log)
