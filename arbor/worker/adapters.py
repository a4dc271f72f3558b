"""LoRA adapters, applied unmerged on top of the base model's linear layers."""

import json
from dataclasses import dataclass
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn

from arbor.errors import InvalidInput
from arbor.modeling.model import LanguageModel


@dataclass(frozen=True, eq=False)
class Adapter:
    """For each layer, the two matrices whose product is added to its output. Empty for the base model."""

    matrices: dict[nn.Module, tuple[Tensor, Tensor]]


def read_adapter(folder: Path, model: LanguageModel) -> Adapter:
    config = json.loads((folder / "adapter_config.json").read_bytes())
    weights = load_file(folder / "adapter_model.safetensors")
    rank, scale = config["r"], config["lora_alpha"] / config["r"]
    matrices: dict[nn.Module, tuple[Tensor, Tensor]] = {}
    for name, layer in model.linear_layers.items():
        down = weights.pop(f"base_model.model.{name}.lora_A.weight", None)
        if down is None:
            continue
        up = weights.pop(f"base_model.model.{name}.lora_B.weight")
        outputs, inputs = layer.weight.shape if isinstance(layer, nn.Linear) else layer.weight.T.shape
        if down.shape != (rank, inputs) or up.shape != (outputs, rank):
            raise InvalidInput(f"{folder}: the adapter of {name} does not fit that layer")
        matrices[layer] = (
            down.T.to(model.device, model.dtype, copy=True),
            (up.T * scale).to(model.device, model.dtype),
        )
    if weights:
        raise InvalidInput(f"{folder}: {min(weights)} belongs to no linear layer of this model")
    return Adapter(matrices)


class AdapterSwitch:
    """Makes the model compute `active`. The base weights are never touched."""

    def __init__(self, model: LanguageModel) -> None:
        self.active = Adapter({})
        for layer in model.linear_layers.values():
            layer.register_forward_hook(self._add)

    def _add(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        if matrices := self.active.matrices.get(layer):
            down, up = matrices
            output.view(-1, up.shape[1]).addmm_(inputs[0].reshape(-1, down.shape[0]) @ down, up)
