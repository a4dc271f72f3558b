"""Models of published shapes whose weights are drawn on the device, so that nothing is read or written."""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
import transformers

from arbor.modeling.shapes import shapes_of
from arbor.modeling.tensors import empty_cache
from arbor.protocol.adapter_files import bare_name
from arbor.sampling.models.outline import Outline
from arbor.sampling.models.size import size_of
from scripts import published
from tests import tiny

# A CPU only shows that the benchmark runs.
_ON_A_CPU = {"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 16, "vocab_size": 512}


@dataclass(frozen=True)
class DrawnModel:
    name: str
    layers: int | None = None

    def __str__(self) -> str:
        return f"{self.layers} layers of {self.name}" if self.layers else self.name

    def shallow(self) -> "DrawnModel":
        """With one layer of each kind. It needs the same kernels, and little memory."""
        return replace(self, layers=4 if "3.5" in self.name else 2)

    @contextmanager
    def on(self, device: torch.device) -> Iterator[tuple[Path, Outline]]:
        """Within this block, loading the folder draws the model."""
        config = published.config_of(self.name).get_text_config()
        config.update({key: tiny.SHAPE[key] for key in ("pad_token_id", "bos_token_id", "eos_token_id")})
        config.update(_ON_A_CPU if device.type == "cpu" else {})
        if layers := self.shallow().layers if device.type == "cpu" else self.layers:
            config.num_hidden_layers = layers
            if kinds := getattr(config, "layer_types", None):
                config.layer_types = kinds[:layers]

        def draw(_: Path, dtype: torch.dtype, *__: object) -> torch.nn.Module:
            with device:
                return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()

        with TemporaryDirectory() as folder, patch("arbor.modeling.reading.read_module", draw):
            config.save_pretrained(folder)
            tiny.make_tokenizer().save_pretrained(folder)
            shapes = {bare_name(name): tuple(shape) for name, shape in shapes_of(folder).items()}
            yield Path(folder), Outline(self.name, size_of(config, shapes))


def free_memory(device: torch.device) -> None:
    gc.collect()
    empty_cache(device)


def now(device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    return time.perf_counter()


def tokens_on(device: torch.device, count: int) -> int:
    return count if device.type != "cpu" else -(-count // 50)
