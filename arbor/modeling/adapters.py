"""LoRA adapters, applied unmerged on top of a model's linear layers, and their files in PEFT's format."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from arbor.errors import InvalidInput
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


def tensor_names(layer_name: str) -> tuple[str, str]:
    return f"base_model.model.{layer_name}.lora_A.weight", f"base_model.model.{layer_name}.lora_B.weight"


def matrix_shapes(layer: nn.Module, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
    weight = layer.get_parameter("weight")
    outputs, inputs = weight.shape if isinstance(layer, nn.Linear) else weight.T.shape
    return (rank, inputs), (outputs, rank)


def paired(
    weights: dict[str, Tensor], layers: dict[str, nn.Module]
) -> dict[nn.Module, tuple[Tensor, Tensor]]:
    names = {layer: tensor_names(name) for name, layer in layers.items()}
    return {layer: (weights[down], weights[up]) for layer, (down, up) in names.items() if down in weights}


def read_adapter(folder: Path, layers: dict[str, nn.Module]) -> Adapter:
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    weights, matrices = load_file(folder / ADAPTER_WEIGHTS), {}
    for name, layer in layers.items():
        if tensor_names(name)[0] in weights:
            down, up = (
                weights.pop(key).to(layer.get_parameter("weight"), copy=True) for key in tensor_names(name)
            )
            if (down.shape, up.shape) != matrix_shapes(layer, config["r"]):
                raise InvalidInput(f"{folder}: the adapter of {name} does not fit that layer")
            matrices[layer] = down, up
    if weights:
        raise InvalidInput(f"{folder}: {min(weights)} belongs to no linear layer of this model")
    return Adapter(matrices, config["lora_alpha"] / config["r"])
