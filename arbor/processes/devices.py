"""What this machine has, and which part of it each process gets."""

import logging
import os
import subprocess
from dataclasses import dataclass
from typing import Literal

import msgspec

from arbor.config.server import DType, ServerConfig
from arbor.errors import InvalidInput, ProcessFailed
from arbor.processes.process import python

log = logging.getLogger(__name__)

Device = Literal["cpu", "cuda", "mps"]


class Gpu(msgspec.Struct):
    name: str
    memory: int


class Hardware(msgspec.Struct):
    device: Device
    gpus: list[Gpu]
    device_has_bf16: bool
    cpu_has_bf16: bool
    threads: int


def detect_hardware() -> Hardware:
    probe = subprocess.run(
        python("arbor.modeling.hardware"),
        capture_output=True,
        timeout=600,
        env=os.environ | {"PYTHONSAFEPATH": "1"},
    )
    if probe.returncode:
        raise ProcessFailed(f"torch does not work here:\n{probe.stderr.decode(errors='replace')}")
    return msgspec.json.decode(probe.stdout.splitlines()[-1], type=Hardware)


@dataclass(frozen=True)
class Layout:
    device: Device
    dtype: DType
    threads: int
    inference_gpus: list[int]
    training_gpus: list[int]

    @property
    def ranks(self) -> int:
        return 1

    @property
    def shares_devices(self) -> bool:
        return self.device != "cuda" or bool(set(self.inference_gpus) & set(self.training_gpus))

    def environment(self, gpus: list[int]) -> dict[str, str]:
        """What makes a child see only `gpus`, which count among those that the server sees."""
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        names = [visible.split(",")[gpu].strip() if visible else str(gpu) for gpu in gpus]
        return {"CUDA_VISIBLE_DEVICES": ",".join(names), "OMP_NUM_THREADS": str(self.threads)}


def plan_layout(config: ServerConfig, hardware: Hardware) -> Layout:
    device = "cpu" if config.device == "cpu" else hardware.device
    has_bf16 = hardware.cpu_has_bf16 if device == "cpu" else hardware.device_has_bf16
    fastest: DType = "bfloat16" if has_bf16 else "float32"
    inference, training = _split_gpus(config, len(hardware.gpus) if device == "cuda" else 0)
    return Layout(
        device, fastest if config.dtype == "auto" else config.dtype, hardware.threads, inference, training
    )


def _split_gpus(config: ServerConfig, count: int) -> tuple[list[int], list[int]]:
    """Each side gets the GPUs configured for it, or else those left over, or else shares the other's."""
    inference, training = config.inference.gpu_ids, config.training.gpu_ids
    for section, gpus in (("inference", inference), ("training", training)):
        if gpus and not count:
            log.warning("%s.gpu_ids is set, but no GPU is in use", section)
        elif gpus and max(gpus) >= count:
            raise InvalidInput(
                f"{section}.gpu_ids names GPU {max(gpus)}, but this machine has 0 to {count - 1}"
            )
    if not count:
        return [], []

    def rest(taken: list[int]) -> list[int]:
        return [gpu for gpu in range(count) if gpu not in taken] or taken

    inference = inference or (rest(training) if training else list(range((count + 1) // 2)))
    return inference, training or rest(inference)
