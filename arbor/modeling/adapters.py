"""LoRA adapters, applied unmerged on top of a model's linear layers, and their files in PEFT's format."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, cast

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import linear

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

Product = Callable[[Tensor], Tensor]


@dataclass(eq=False)
class Adapter:
    """A LoRA adapter. One without matrices stands for the base model."""

    # For each adapted layer, the matrices `down`, [rank, inputs], and `up`, [outputs, rank].
    matrices: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)
    scale: float = 1.0
    # Set when this is several adapters concatenated along the rank: [tokens, rank], true in the columns of
    # the adapters that a token does not use.
    foreign: Tensor | None = None
    # A CUDA stream to run the LoRA matmuls in parallel with the base layer's. It helps only in a CUDA graph.
    side_stream: Any = None

    @property
    def rank(self) -> int:
        return next((len(down) for down, _ in self.matrices.values()), 0)


class AdaptedLayer(nn.Module):
    """Mixed into a linear layer's class to add an adapter's product, so that weights keep their names."""

    adapter: Adapter
    down: Tensor | None = None
    up: Tensor
    # If set, replaces the base layer's matmul with one whose weights were rearranged for the CPU's kernels.
    packed: Product | None = None

    @staticmethod
    def convert(layer: nn.Module) -> "AdaptedLayer":
        layer.__class__ = _adapted_class(cast(type, type(layer)))
        return cast(AdaptedLayer, layer)

    def use(self, adapter: Adapter) -> None:
        down, up = adapter.matrices.get(self, (None, None))
        # `nn.Module.__setattr__` is bypassed, since it would register trained matrices in the model.
        vars(self).update(adapter=adapter, down=down, up=up)

    def forward(self, input: Tensor) -> Tensor:
        product = self.packed or super().forward
        if self.down is None:
            return product(input)
        rows, adapter = input.flatten(0, -2), self.adapter
        if side := adapter.side_stream:
            streams = torch.get_device_module(rows.device)
            main = streams.current_stream()
            side.wait_stream(main)
            with streams.stream(side):
                change = linear(self._project_down(rows, self.down), self.up)
            output = product(rows)
            main.wait_stream(side)
            output.add_(change, alpha=adapter.scale)
        else:
            projected, output = self._project_down(rows, self.down), product(rows)
            # Autocast does not convert the inputs of in-place operations such as `addmm_`.
            up = self.up if self.up.dtype == output.dtype else self.up.to(output.dtype)
            output.addmm_(projected, up.T, alpha=adapter.scale)
        return output.view(*input.shape[:-1], -1)

    def _project_down(self, rows: Tensor, down: Tensor) -> Tensor:
        projected, foreign = linear(rows, down), self.adapter.foreign
        return projected if foreign is None else projected.masked_fill_(foreign, 0)


@cache
def _adapted_class(base: type) -> type:
    return type(f"Adapted{base.__name__}", (AdaptedLayer, base), {})


def matrix_shapes(layer: nn.Module, rank: int) -> tuple[tuple[int, int], tuple[int, int]]:
    weight = layer.get_parameter("weight")
    outputs, inputs = weight.shape if isinstance(layer, nn.Linear) else weight.T.shape
    return (rank, inputs), (outputs, rank)


def matrices_by_layer(
    weights: Mapping[str, Tensor], layers: Mapping[str, nn.Module], rank: int
) -> dict[nn.Module, tuple[Tensor, Tensor]]:
    """Pair an adapter's tensors with the model's layers, leaving out those for images and sound."""
    by_bare_name = {bare_name(name): layer for name, layer in layers.items()}
    matrices = {}
    for tensor_name in weights:
        name = layer_of(tensor_name) or tensor_name
        if NOT_FOR_TEXT.search(name):
            continue
        if (layer := by_bare_name.get(bare_name(name))) is None:
            raise InvalidInput(f"the adapter's {tensor_name} belongs to no linear layer of this model")
        down, up = (weights.get(key) for key in matrix_names(name))
        if down is None or up is None or (down.shape, up.shape) != matrix_shapes(layer, rank):
            raise InvalidInput(f"the adapter of {name} does not fit that layer")
        matrices[layer] = down, up
    return matrices


def read_adapter(folder: Path, layers: Mapping[str, nn.Module]) -> Adapter:
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    matrices = matrices_by_layer(load_file(folder / ADAPTER_WEIGHTS), layers, rank_and_alpha(config)[0])
    for layer, (down, up) in matrices.items():
        weight = layer.get_parameter("weight")
        matrices[layer] = down.to(weight, copy=True), up.to(weight, copy=True)
    return Adapter(matrices, scale_of(config))
