"""LoRA adapters, applied unmerged on top of a model's linear layers, and their files in PEFT's format."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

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
    """For each layer, the matrices down [inputs, rank] and up [rank, outputs]. Empty for the base model."""

    matrices: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)
    scale: float = 1.0

    def apply(self, layer: nn.Module, product: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
        """The layer's own `product`, and what the adapter adds. Each call of torch counts while decoding."""
        if not (pair := self.matrices.get(layer)):
            return product(input)
        (down, up), rows = pair, input.flatten(0, -2)
        narrow, output = rows.mm(down), product(rows)
        up = up if up.dtype == output.dtype else up.to(output.dtype)  # Autocast skips what works in place.
        return output.addmm_(narrow, up, alpha=self.scale).view(*input.shape[:-1], -1)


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
        matrices[layer] = down.T, up.T
    return matrices


def read_adapter(folder: Path, layers: dict[str, nn.Module]) -> Adapter:
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    matrices = paired(load_file(folder / ADAPTER_WEIGHTS), layers, rank_and_alpha(config)[0])
    for layer, (down, up) in matrices.items():
        weight = layer.get_parameter("weight")
        # In these layouts their products are the fastest.
        matrices[layer] = down.to(weight, copy=True), up.to(weight, copy=True).contiguous()
    return Adapter(matrices, scale_of(config))
