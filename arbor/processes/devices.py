"""What this machine has, and which part of it each process gets."""

import importlib.util
import logging
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import msgspec

from arbor.config.basics import DType
from arbor.errors import InvalidInput, ProcessFailed
from arbor.processes.sites import (
    LOOPBACK_INTERFACE,
    Here,
    Site,
    Sites,
    collectives_on,
    computing_site,
    run_module,
)

if TYPE_CHECKING:  # The config's imports would delay the fork server.
    from arbor.config.server import ServerConfig

log = logging.getLogger(__name__)

Device = Literal["cpu", "cuda", "mps"]

CUDA_GPUS, HIP_GPUS = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"


class Gpu(msgspec.Struct):
    name: str
    memory: int


class Hardware(msgspec.Struct):
    device: Device
    gpus: list[Gpu]
    device_has_bf16: bool
    cpu_has_bf16: bool
    threads: int
    memory: int
    # On a Mac, the bytes of main memory that Apple recommends the GPU use at most.
    mps_memory: int = 0
    why_no_gpus: str = ""
    # Whether the system shows GPUs that the user has not hidden, and torch can use none.
    has_unusable_gpus: bool = False
    # Whether /dev/shm is too small for NCCL to join this machine's GPUs.
    lacks_shared_memory: bool = False


PROBE_SECONDS = 600


def detect_hardware(visible_gpus: Mapping[str, str] | None = None) -> Hardware:
    probe = run_module("arbor.modeling.hardware", seconds=PROBE_SECONDS, variables=visible_gpus)
    if probe.returncode:
        raise ProcessFailed(f"torch does not work here:\n{probe.stderr}")
    return msgspec.json.decode(probe.stdout.splitlines()[-1], type=Hardware)


@dataclass(frozen=True)
class Layout:
    hardware: Hardware
    device: Device
    dtype: DType
    # For each worker, the indices of its GPUs. Without GPUs, each worker has an empty list.
    workers: list[list[int]]
    training_gpus: list[int]
    ranks: int
    # Whether the trainer's ranks shard the model among them with FSDP, instead of each holding a copy.
    sharded: bool = False
    # Whether all processes run on the server's own machine, as they do without Ray.
    is_local: bool = True

    @property
    def shares_devices(self) -> bool:
        return self.device != "cuda" or any(
            gpu in self.training_gpus for gpus in self.workers for gpu in gpus
        )

    @property
    def lenders(self) -> list[int]:
        """For each rank, the worker whose memory it can map. Empty unless every rank has such a worker."""
        can_map = self.device == "cuda" or (self.device == "cpu" and sys.platform == "linux")
        if self.sharded or not self.is_local or not can_map:
            return []
        devices = [[gpu] for gpu in self.training_gpus] or [[]] * self.ranks
        are_beside_workers = all(gpus in self.workers for gpus in devices)
        return [self.workers.index(gpus) for gpus in devices] if are_beside_workers else []

    def device_memory(self, gpus: list[int]) -> int:
        """The bytes of the smallest of these GPUs. Without GPUs, the main memory that the device may use."""
        main = self.hardware.mps_memory if self.device == "mps" else self.hardware.memory
        return min((self.hardware.gpus[gpu].memory for gpu in gpus), default=main)

    @property
    def worker_memory(self) -> int:
        return self.device_memory([gpu for gpus in self.workers for gpu in gpus])

    def local_sites(self, wrap: Callable[[Here], Site] = lambda here: here) -> Sites:
        workers = [wrap(self._site(gpus, len(self.workers), is_worker=True)) for gpus in self.workers]
        return Sites(workers, [wrap(self._site(self.training_gpus, self.ranks, is_worker=False))])

    def _site(self, gpus: list[int], siblings: int, is_worker: bool) -> Here:
        """A launcher of local processes that get only these GPUs, and 1/`siblings` of the CPU cores."""
        # ROCm prefers HIP's variable to CUDA's, and both count among the GPUs of ROCR_VISIBLE_DEVICES.
        cuda = os.getenv(CUDA_GPUS)
        share = {CUDA_GPUS: _names(gpus, cuda), HIP_GPUS: _names(gpus, os.getenv(HIP_GPUS) or cuda)}
        share["OMP_NUM_THREADS"] = str(max(1, self.hardware.threads // siblings))
        return computing_site(share | collectives_on(LOOPBACK_INTERFACE), is_worker)


def _names(gpus: list[int], visible: str | None) -> str:
    """These GPUs as a `*_VISIBLE_DEVICES` variable lists them, counted among the server's `visible` ones."""
    if not visible:
        return ",".join(map(str, gpus))
    # The variable of another vendor than the GPUs' may list too few, and has no effect.
    names = dict(enumerate(visible.split(",")))
    return ",".join(names[gpu].strip() for gpu in gpus if gpu in names)


def no_usable_gpu(hardware: Hardware) -> str:
    return f"torch cannot use a GPU ({hardware.why_no_gpus}); to go on without one, set `device: cpu`"


def require_ray() -> None:
    if not importlib.util.find_spec("ray"):
        raise InvalidInput("ray.address is set, but Ray is not installed: install Arbor's extra `ray`")


def plan_layout(config: "ServerConfig", hardware: Hardware) -> Layout:
    wants_gpus = config.device == "cuda" or (config.device == "auto" and hardware.has_unusable_gpus)
    if wants_gpus and not hardware.gpus:
        raise InvalidInput(no_usable_gpu(hardware))
    device = "cpu" if config.device == "cpu" else hardware.device
    has_bf16 = hardware.cpu_has_bf16 if device == "cpu" else hardware.device_has_bf16
    fastest: DType = "bfloat16" if has_bf16 else "float16" if device == "cuda" else "float32"
    dtype = fastest if config.dtype == "auto" else config.dtype
    if config.inactivity_timeout is not None:
        log.warning("inactivity_timeout has no effect; see timeouts.idle")

    if device == "cuda":
        workers, training = _assign_gpus(config, len(hardware.gpus))
    else:
        workers, training = [list[int]()] * (config.inference.workers or 1), []
        if config.inference.gpu_ids or config.training.gpu_ids:
            log.warning("gpu_ids is set, but no GPU is in use")
    ranks = len(training) or config.training.processes or 1
    if device == "mps" and ranks > 1:
        raise InvalidInput("training.processes must be 1 on MPS")
    uses_nccl = len(training) > config.training.machines or len(workers[0]) > 1
    if uses_nccl and hardware.lacks_shared_memory:
        raise InvalidInput(
            "/dev/shm is too small for NCCL to join several GPUs: give the container --shm-size=1g or "
            "--ipc=host, or else set NCCL_SHM_DISABLE=1, which can be slower"
        )
    if config.training.fsdp and ranks == 1:
        log.warning("training.fsdp has no effect with one trainer rank")
    sharded = config.training.fsdp and ranks > 1
    return Layout(hardware, device, dtype, workers, training, ranks, sharded, is_local=not config.ray)


def _assign_gpus(config: "ServerConfig", count: int) -> tuple[list[list[int]], list[int]]:
    """Return each worker's GPUs and the trainer's. If either has no `gpu_ids` set, it gets the other GPUs."""
    width = config.inference.tensor_parallel
    workers, ranks = config.inference.workers, config.training.processes
    inference, training = config.inference.gpu_ids, config.training.gpu_ids
    for section, gpus in (("inference", inference), ("training", training)):
        if gpus and max(gpus) >= count:
            raise InvalidInput(
                f"{section}.gpu_ids names GPU {max(gpus)}, but this machine has 0 to {count - 1}"
            )

    def pick(taken: list[int], wanted: int | None, multiple: int) -> list[int]:
        """Choose `wanted` GPUs, free ones first. By default take all free ones, or all if none is free."""
        free = [gpu for gpu in range(count) if gpu not in taken]
        available = len(free) or count
        wanted = wanted or max(multiple, available - available % multiple)
        return sorted((free + taken)[:wanted])

    if not inference and training:
        inference = pick(training, workers * width if workers else None, width)
    elif not inference:
        share = count - ranks if ranks else (count + 1) // 2
        inference = pick([], (workers or max(1, share // width)) * width, width)
    training = training or pick(inference, ranks, 1)

    if len(inference) % width or (workers and workers * width != len(inference)):
        raise InvalidInput(
            f"inference has the GPUs {inference}, which is not inference.workers x inference.tensor_parallel"
        )
    if ranks and ranks != len(training):
        raise InvalidInput(f"training.processes is {ranks}, but training has the GPUs {training}")
    return [inference[start : start + width] for start in range(0, len(inference), width)], training
