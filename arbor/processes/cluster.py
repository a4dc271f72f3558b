"""Reserving a server's devices on Ray: one placement group, with a bundle per worker or trainer machine.

Ray chooses the machines, reports a lost machine, and moves its bundles elsewhere. Ray frees everything when
the server ends, however that happens.
"""

import asyncio
import logging
import socket
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import msgspec
import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from arbor.config.server import ServerConfig
from arbor.errors import DeadlineExceeded, InvalidInput, ProcessFailed
from arbor.processes.devices import Hardware, Layout, plan_layout
from arbor.processes.node import ACTOR_SETTINGS, NodeActor
from arbor.processes.sites import HostAndPort, Launch, Site, Sites

log = logging.getLogger(__name__)

Bundle = dict[str, float]

_REPORT_SECONDS = 15
_PLACEMENT_TRIES = 5


class RaySite(Site):
    def __init__(
        self, group: PlacementGroup, index: int, is_worker: bool, ranks: int = 1, has_peers: bool = False
    ) -> None:
        self._bundle, self._arguments = group.bundle_specs[index], (ranks, has_peers, is_worker)
        self._strategy = PlacementGroupSchedulingStrategy(group, index)
        self.actor = self._new_actor()

    def _new_actor(self) -> Any:
        others = dict(self._bundle)
        share = {
            "num_cpus": others.pop("CPU", 0),
            "num_gpus": others.pop("GPU", 0),
            "memory": others.pop("memory", None),
        }
        settings = {"scheduling_strategy": self._strategy, "runtime_env": {"env_vars": ACTOR_SETTINGS}}
        node: Any = ray.remote(NodeActor)
        return node.options(**share, resources=others, **settings).remote(*self._arguments)

    def _replace(self, lost: Any) -> None:
        if self.actor is lost:
            log.warning("A machine was lost, and Ray is asked for %s on another", self._bundle)
            # Kill the old actor: if its machine was only disconnected, its processes would keep running.
            ray.kill(lost)
            self.actor = self._new_actor()

    async def free_address(self) -> HostAndPort:
        """A free host and port on this bundle's machine. If that is lost, waits for Ray to find another."""
        # Try several times: until Ray notices that a machine is lost, it puts each new actor there again.
        for _ in range(_PLACEMENT_TRIES):
            actor = self.actor
            try:
                address: HostAndPort = await actor.free_address.remote()
            except RayError as error:
                self._replace(actor)
                cause = str(error)
            else:
                return address
        raise ProcessFailed(f"Ray cannot provide a machine: {cause}")

    def run(self, launch: Launch, ended: Callable[[str], None]) -> Callable[[], None]:
        actor = None

        async def attend() -> str:
            nonlocal actor
            try:
                await self.free_address()
                actor = self.actor
                return str(await actor.run.remote(launch))
            except ProcessFailed as error:
                return f"cannot be started: {error}"
            except RayError:
                self._replace(actor)
                return "was lost with its machine"

        def stop() -> None:
            if actor:
                actor.stop.remote(launch.log)
            else:
                task.cancel()

        task = asyncio.create_task(attend())
        task.add_done_callback(lambda _: ended("was stopped" if task.cancelled() else task.result()))
        return stop


def connect(config: ServerConfig) -> tuple[list[Bundle], list[Bundle]]:
    """Join the Ray cluster. Returns the resources needed by each worker, and by each trainer machine."""
    assert config.ray
    try:
        # Probe the address first, since `ray.init` would retry an unreachable address for many minutes.
        if config.ray.address != "auto":
            host, _, port = config.ray.address.rpartition(":")
            socket.create_connection((host, int(port)), _REPORT_SECONDS).close()
        ray.init(config.ray.address, log_to_driver=False, configure_logging=False)
    except (OSError, OverflowError, ValueError, RuntimeError) as error:
        raise InvalidInput(f"ray.address: cannot join the cluster at {config.ray.address}: {error}") from None
    on_gpus = config.device == "cuda" or _finds_gpus(config)

    def bundle(devices: int, extra: Bundle) -> Bundle:
        return {"CPU": devices} | extra | ({"GPU": devices} if on_gpus else {})

    training, inference = config.training, config.inference
    worker = bundle(inference.tensor_parallel, config.ray.worker_resources)
    machine = bundle((training.processes or 1) // training.machines, config.ray.trainer_resources)
    return [worker] * (inference.workers or 1), [machine] * training.machines


def _finds_gpus(config: ServerConfig) -> bool:
    return config.device == "auto" and "GPU" in ray.cluster_resources()


def free_resources() -> Bundle:
    return {
        name: amount for name, amount in ray.available_resources().items() if not name.startswith("node:")
    }


def reserve(config: ServerConfig, probe: Path) -> tuple[Layout, Sites]:
    """Reserve the server's devices until it exits. `probe` is an unused path, to test the shared storage."""
    workers, trainer = connect(config)
    group = placement_group(workers + trainer, strategy="PACK")
    deadline = time.monotonic() + config.timeouts.start
    while not group.wait(min(_REPORT_SECONDS, config.timeouts.start)):
        wanted = (
            f"Ray has no room for {workers + trainer}, each on one machine; it has {free_resources()} free"
        )
        if time.monotonic() >= deadline:
            raise DeadlineExceeded(f"{wanted} (timeouts.start)")
        log.info("Waiting, because %s", wanted)
    if _finds_gpus(config) and "GPU" not in workers[0]:
        raise InvalidInput(
            "the cluster got its first GPUs after the server had asked for none: set `device: cuda` to "
            "demand GPUs, or `device: cpu` to go on without"
        )
    ranks = config.training.processes or 1
    sites = [RaySite(group, index, is_worker=True) for index in range(len(workers))]
    sites += [
        RaySite(
            group,
            len(workers) + index,
            is_worker=False,
            ranks=ranks // len(trainer),
            has_peers=len(trainer) > 1,
        )
        for index in range(len(trainer))
    ]
    hardware = _combined_hardware(_inspect(sites, probe, config.timeouts.start))
    # Fix the process counts, so that GPUs are assigned in the order reserved on Ray: workers first.
    sections = {
        "inference": config.inference.model_copy(update={"workers": len(workers)}),
        "training": config.training.model_copy(update={"processes": ranks}),
    }
    layout = plan_layout(config.model_copy(update=sections), hardware)
    return layout, Sites([*sites[: len(workers)]], [*sites[len(workers) :]], ray.util.get_node_ip_address())


def _inspect(sites: list[RaySite], probe: Path, seconds: float) -> list[Hardware]:
    probe.touch()
    try:
        asked = [site.actor.inspect.remote(probe, sys.executable, version("arbor-rl")) for site in sites]
        found: list[Any] = ray.get(asked, timeout=seconds)
        hosts = probe.read_text().split()
    except RayError as error:
        raise ProcessFailed(f"every machine of the cluster needs Arbor installed, but: {error}") from None
    finally:
        probe.unlink()
    for fault in found:
        if isinstance(fault, str):
            raise InvalidInput(fault)
    if len(hosts) != len(sites):
        raise InvalidInput(
            "storage_path must be shared, but the server does not see what other machines write there"
        )
    log.info("Ray has placed the workers and the trainer on %s", ", ".join(sorted(set(hosts))))
    return found


def _combined_hardware(machines: list[Hardware]) -> Hardware:
    """Describe the cluster as one machine, with all the GPUs and the weakest machine's other abilities."""
    return msgspec.structs.replace(
        machines[0],
        gpus=[gpu for machine in machines for gpu in machine.gpus],
        device_has_bf16=all(machine.device_has_bf16 for machine in machines),
        cpu_has_bf16=all(machine.cpu_has_bf16 for machine in machines),
        memory=min(machine.memory for machine in machines),
        lacks_shared_memory=any(machine.lacks_shared_memory for machine in machines),
    )
