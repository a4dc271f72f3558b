"""LoRA adapters, applied unmerged on top of a model's linear layers, and their files in PEFT's format."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from arbor.errors import InvalidInput
from arbor.protocol.adapter_files import (
    NOT_FOR_TEXT,
    bare_name,
    layer_of,
    matrix_names,
    rank_and_alpha,
    scale_of,
)
from arbor.protocol.filenames import ADAPTER_CONFIG, ADAPTER_WEIGHTS


@dataclass(frozen=True, eq=False)
class Adapter:
    """For each layer, the matrices down and up whose scaled product is added. Empty for the base model."""

    matrices: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)
    scale: float = 1.0

    def added_to(self, output: Tensor, layer: nn.Module, input: Tensor) -> Tensor:
        if not (pair := self.matrices.get(layer)):
            return output
        down, up = pair
        narrow = nn.functional.linear(input.flatten(0, -2), down)
        return torch.addmm(output.flatten(0, -2), narrow, up.T, alpha=self.scale).view_as(output)


def matrix_shapes(layer: nn.Module, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
    weight = layer.get_parameter("weight")
    outputs, inputs = weight.shape if isinstance(layer, nn.Linear) else weight.T.shape
    return (rank, inputs), (outputs, rank)


def paired(
    weights: Mapping[str, Tensor], layers: dict[str, nn.Module], rank: int
) -> dict[nn.Module, tuple[Tensor, Tensor]]:
    """The matrices of the layers that text passes through, whichever class of the model named them."""
    by_bare_name, matrices = {bare_name(name): layer for name, layer in layers.items()}, {}
    for tensor_name in weights:
        if NOT_FOR_TEXT.search(name := layer_of(tensor_name) or tensor_name):
            continue
        if (layer := by_bare_name.get(bare_name(name))) is None:
            raise InvalidInput(f"the adapter's {tensor_name} belongs to no linear layer of this model")
        down, up = (weights.get(key) for key in matrix_names(name))
        if down is None or up is None or (down.shape, up.shape) != matrix_shapes(layer, rank):
            raise InvalidInput(f"the adapter of {name} does not fit that layer")
        matrices[layer] = down, up
    return matrices


def read_adapter(folder: Path, layers: dict[str, nn.Module]) -> Adapter:
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    matrices = paired(load_file(folder / ADAPTER_WEIGHTS), layers, rank_and_alpha(config)[0])
    for layer, (down, up) in matrices.items():
        weight = layer.get_parameter("weight")
        matrices[layer] = down.to(weight, copy=True), up.to(weight, copy=True)
    return Adapter(matrices, scale_of(config))
