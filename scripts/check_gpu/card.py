"""The device under test: how much memory it has, and the models, plans, ranks and servers made for it."""

import sys
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from arbor.cli.forecast import plan_for, recent_gpus
from arbor.config.basics import GIB, Quantization
from arbor.config.run import RunOptions
from arbor.config.server import ServerConfig
from arbor.modeling.model import DTYPES
from arbor.processes.devices import Layout
from arbor.processes.sites import python
from arbor.runs.planning.planner import RunPlan
from arbor.sampling.models.outline import Outline
from arbor.trainer.operations import Rank
from arbor.trainer.policies import Base
from scripts import published
from tests import tiny
from tests.servers import Server

# Small, but with the head size that GPU kernels are built for.
_SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}


class Card:
    def __init__(self, layout: Layout, scratch: Path, engine: dict[str, Any], gib: float | None) -> None:
        """`engine` says how SGLang is started. `gib` caps the memory: without a GPU, only in the plans."""
        self.scratch, self.engine = scratch, engine
        self.device, self.dtype, self.is_gpu = layout.device, layout.dtype, layout.device == "cuda"
        # Whether a worker here can lend its weights to a trainer.
        self.lends = sys.platform == "linux"
        self._ballast: list[torch.Tensor] = []
        hardware = layout.hardware
        if self.is_gpu:
            gpus = [replace(gpu, memory=self._leave_free(n, gib)) for n, gpu in enumerate(hardware.gpus)]
            hardware = replace(hardware, gpus=gpus)
        elif gib:
            most = int(gib * GIB)
            hardware = replace(
                hardware, memory=min(hardware.memory, most), mps_memory=min(hardware.mps_memory, most)
            )
        self.hardware = hardware

    def _leave_free(self, gpu: int, gib: float | None) -> int:
        """Take up the GPU's memory beyond a card of this size. Returns the bytes left for Arbor.

        Those are fewer than the GPU's even with no cap, since this process has a CUDA context there too.
        """
        torch.ones(1, device=gpu).item()  # The first kernel enlarges the context.
        free, _ = torch.cuda.mem_get_info(gpu)
        left = min(free, recent_gpus(f"{gib:g}").gpus[0].memory) if gib else free
        self._ballast.append(torch.empty(free - left, dtype=torch.uint8, device=gpu))
        if gib:
            print(f"  GPU {gpu} has {torch.cuda.mem_get_info(gpu)[0] / GIB:.1f} GiB free")
        return left

    @property
    def precisions(self) -> list[str]:
        """fp32 shows a small mistake, and the server's own precision takes other kernels."""
        return list(dict.fromkeys(["float32", self.dtype]))

    def tiny(self, kind: str = "llama", **changes: object) -> Path:
        return tiny.make_model(self.scratch / kind, kind, **_SHAPE | changes)

    def published(self, name: str, **changes: object) -> Path:
        return published.write_random_model(name, self.scratch / name, self.device, **changes)

    def rank(self, folder: Path, dtype: str, quantization: Quantization | None = None) -> Rank:
        device = torch.device(self.device)
        return Rank(Base(str(folder), folder, DTYPES[dtype], device, quantization=quantization))

    def on_one_device(self) -> dict[str, Any]:
        """The config in which the worker and the trainer share the first GPU."""
        gpus = {"gpu_ids": 0} if self.is_gpu else {}
        return {"inference": self.engine | gpus | {"release_cache": True}, "training": gpus}

    def plan(self, model: Outline, **options: object) -> RunPlan:
        """For an adapter, on one device."""
        config, asked = ServerConfig.parse(self.on_one_device()), RunOptions.parse({"lora": True} | options)
        return plan_for(config, model, self.hardware, asked, asked.max_context_length or 0)

    def server(self, config: dict[str, Any]) -> Server:
        wrapper = python("scripts.check_gpu.serve", msgspec.json.encode(self.hardware).decode())
        return Server(self.scratch / "server", {"device": "auto", "dtype": "auto"} | config, wrapper=wrapper)
