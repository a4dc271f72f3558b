"""LoRA adapters, applied unmerged on top of a model's linear layers, and their files in PEFT's format."""

import json
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import linear

from arbor.errors import InvalidInput
from arbor.modeling.nf4 import Nf4Linear
from arbor.protocol.adapter_files import (
    NOT_FOR_TEXT,
    bare_name,
    is_stack,
    layer_of,
    matrix_names,
    rank_and_alpha,
    scale_of,
)
from arbor.protocol.filenames import ADAPTER_CONFIG, ADAPTER_WEIGHTS

# A rank is padded to a multiple of this, since a GPU's fast and grouped matmuls need rows of 16 bytes.
RANK_STEP = 8

Product = Callable[[Tensor], Tensor]
Shape = tuple[int, ...]
M = TypeVar("M", bound=nn.Module)


@dataclass(eq=False)
class Adapter:
    """A LoRA adapter. One without matrices stands for the base model."""

    # For each adapted layer, the matrices `down`, [rank, inputs], and `up`, [outputs, rank]. Those of a stack
    # of experts have a first axis more.
    matrices: dict["Adaptable", tuple[Tensor, Tensor]] = field(default_factory=dict)
    scale: float = 1.0
    # Set when this is several adapters concatenated along the rank: [tokens, rank], true in the columns of
    # the adapters that a token does not use.
    foreign: Tensor | None = None
    # A CUDA stream to run the LoRA matmuls in parallel with the base layer's. It helps only in a CUDA graph.
    side_stream: Any = None

    @property
    def rank(self) -> int:
        return next((down.shape[-2] for down, _ in self.matrices.values()), 0)


class Adaptable(nn.Module):
    """A layer that adds an adapter's product to its own."""

    adapter: Adapter
    down: Tensor | None = None
    up: Tensor

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """[outputs, inputs], after the number of experts for a stack."""

    @property
    @abstractmethod
    def like(self) -> Tensor:
        """A tensor with the device and the dtype that the layer computes in."""

    @abstractmethod
    def merge(self, change: Tensor) -> None:
        """Add a tensor of the layer's `shape` to its weights."""

    def matrix_shapes(self, rank: int) -> tuple[Shape, Shape]:
        *experts, outputs, inputs = self.shape
        return (*experts, rank, inputs), (*experts, outputs, rank)

    def use(self, adapter: Adapter) -> None:
        down, up = adapter.matrices.get(self, (None, None))
        # `nn.Module.__setattr__` is bypassed, since it would register trained matrices in the model.
        vars(self).update(adapter=adapter, down=down, up=up)


def mix_in(kind: type[M], module: nn.Module) -> M:
    """Put `kind` before a module's own class, so that its weights keep their names."""
    module.__class__ = _mixed_class(cast(type, kind), cast(type, type(module)))
    return cast(M, module)


@cache
def _mixed_class(kind: type, base: type) -> type:
    return type(f"Adapted{base.__name__}", (kind, base), {})


class AdaptedLayer(Adaptable):
    """Mixed into the class of a linear layer: torch's, GPT-2's transposed one, or one in 4 bits."""

    # If set, replaces the base layer's matmul with one whose weights were rearranged for the CPU's kernels.
    packed: Product | None = None

    @property
    def shape(self) -> Shape:
        return (self.out_features, self.in_features) if isinstance(self, nn.Linear) else self.like.shape[::-1]

    @property
    def like(self) -> Tensor:
        weight = self.get_parameter("weight")
        return weight.new_empty(0, dtype=self.dtype) if isinstance(self, Nf4Linear) else weight

    def merge(self, change: Tensor) -> None:
        # The weight is replaced, not changed in place, since a head may be tied to the embeddings.
        self.weight = nn.Parameter(self.like + (change if isinstance(self, nn.Linear) else change.T))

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


def load_matrices(file: Path, rank: int) -> dict[str, Tensor]:
    """An adapter's tensors, memory-mapped. PEFT joins all experts' matrices into one, which is undone."""
    tensors = load_file(file)
    for name, is_down in _of_stacks(tensors):
        joined = tensors[name]
        tensors[name] = (
            joined.unflatten(0, (-1, rank)) if is_down else joined.unflatten(1, (rank, -1)).permute(2, 0, 1)
        ).contiguous()
    return tensors


def save_matrices(matrices: Mapping[str, Tensor], file: Path) -> None:
    tensors = {name: each.detach() for name, each in matrices.items()}
    for name, is_down in _of_stacks(tensors):
        stack = tensors[name]
        tensors[name] = (
            (stack.flatten(0, 1) if is_down else stack.permute(1, 2, 0).flatten(1)).contiguous().cpu()
        )
    save_file(tensors, file, metadata={"format": "pt"})


def _of_stacks(names: Iterable[str]) -> list[tuple[str, bool]]:
    """The names of the experts' matrices, each with whether it is a `down` matrix."""
    layers = {name: layer_of(name) or "" for name in names}
    return [(name, name == matrix_names(layer)[0]) for name, layer in layers.items() if is_stack(layer)]


def matrices_by_layer(
    weights: Mapping[str, Tensor], layers: Mapping[str, Adaptable], rank: int
) -> dict[Adaptable, tuple[Tensor, Tensor]]:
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
        if down is None or up is None or (down.shape, up.shape) != layer.matrix_shapes(rank):
            raise InvalidInput(f"the adapter of {name} does not fit that layer")
        matrices[layer] = down, up
    return matrices


def read_adapter(folder: Path, layers: Mapping[str, Adaptable]) -> Adapter:
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    rank, _ = rank_and_alpha(config)
    matrices = matrices_by_layer(load_matrices(folder / ADAPTER_WEIGHTS, rank), layers, rank)
    for layer, (down, up) in matrices.items():
        matrices[layer] = down.to(layer.like, copy=True), up.to(layer.like, copy=True)
    return Adapter(matrices, scale_of(config))
