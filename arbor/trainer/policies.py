"""The two kinds of policy: a LoRA adapter on a shared base model, and a model's full weights."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import peft
import peft.functional
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from arbor.errors import InvalidInput
from arbor.modeling.model import LanguageModel
from arbor.protocol.messages import Create, Lora
from arbor.trainer.optimizer import Optimizer

ADAPTER_FILE = "adapter_model.safetensors"


@dataclass
class Base:
    """The model that a trainer's policies start from."""

    name: str
    folder: Path
    dtype: torch.dtype
    device: torch.device

    @cached_property
    def frozen(self) -> LanguageModel:
        return LanguageModel(self.folder, self.dtype, self.device)

    @cached_property
    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)


class Policy(ABC):
    def __init__(self, base: Base, settings: Create, parameters: dict[str, nn.Parameter]) -> None:
        self.base = base
        self.settings = settings
        self.parameters = parameters
        self.optimizer = Optimizer(parameters)

    @abstractmethod
    def current(self) -> LanguageModel:
        """The model, set to compute this policy."""

    def reference(self) -> LanguageModel:
        """The model, set to compute what this policy started from."""
        peft.functional.set_adapter(self.base.frozen.module, [])
        return self.base.frozen

    @abstractmethod
    def write_weights(self, folder: Path, exact: bool) -> None:
        """Write a folder that transformers or PEFT loads. Unless `exact`, it need only suit sampling."""

    @abstractmethod
    def read_weights(self, folder: Path) -> None: ...

    @abstractmethod
    def drop(self) -> None: ...


class FullPolicy(Policy):
    """Keeps fp32 weights whatever it computes in, since bf16 would round most updates away."""

    def __init__(self, base: Base, settings: Create) -> None:
        self._model = LanguageModel(base.folder, torch.float32, base.device)
        super().__init__(base, settings, dict(self._model.module.requires_grad_().named_parameters()))

    def current(self) -> LanguageModel:
        return self._model

    def write_weights(self, folder: Path, exact: bool) -> None:
        dtype = torch.float32 if exact else self.base.dtype
        # Tied weights must stay one tensor for transformers to see the tie.
        copies = {parameter: parameter.detach().to("cpu", dtype) for parameter in self.parameters.values()}
        weights = self._model.module.state_dict(keep_vars=True)
        self._model.module.save_pretrained(
            folder, state_dict={name: copies.get(tensor, tensor) for name, tensor in weights.items()}
        )
        self.base.tokenizer.save_pretrained(folder)

    def read_weights(self, folder: Path) -> None:
        self._model.load_weights(folder)

    def drop(self) -> None:
        del self._model


class LoraPolicy(Policy):
    def __init__(self, base: Base, settings: Create, lora: Lora) -> None:
        module = base.frozen.module
        self._adapter = settings.policy
        self._config = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=int(lora.alpha) if lora.alpha == int(lora.alpha) else lora.alpha,  # type: ignore[arg-type]
            target_modules=_targets(base.frozen, lora.targets),
            task_type="CAUSAL_LM",
            base_model_name_or_path=base.name,
        )
        torch.manual_seed(settings.seed)
        peft.inject_adapter_in_model(self._config, module, self._adapter)
        peft.functional.cast_adapter_dtype(module, self._adapter)
        # Named as in PEFT's files, which leave the adapter's name out.
        parameters = {
            "base_model.model." + name.replace(f".{self._adapter}.", "."): parameter
            for name, parameter in module.named_parameters()
            if f".{self._adapter}." in name
        }
        super().__init__(base, settings, parameters)

    def current(self) -> LanguageModel:
        peft.functional.set_adapter(self.base.frozen.module, self._adapter)
        return self.base.frozen

    def write_weights(self, folder: Path, exact: bool) -> None:
        self._config.save_pretrained(str(folder))
        weights: dict[str, Tensor] = {name: parameter.detach() for name, parameter in self.parameters.items()}
        save_file(weights, folder / ADAPTER_FILE, metadata={"format": "pt"})
        if exact:
            self.base.tokenizer.save_pretrained(folder)

    @torch.no_grad()
    def read_weights(self, folder: Path) -> None:
        weights = load_file(folder / ADAPTER_FILE)
        if {name: w.shape for name, w in weights.items()} != {
            name: p.shape for name, p in self.parameters.items()
        }:
            raise InvalidInput(f"{folder} holds an adapter of another rank or on other layers")
        for name, parameter in self.parameters.items():
            parameter.copy_(weights[name])

    def drop(self) -> None:
        module = self.reference().module
        peft.functional.delete_adapter(module, self._adapter, prefix="lora_")
        module.peft_config.pop(self._adapter, None)


def _targets(model: LanguageModel, asked: list[str] | None) -> list[str]:
    """Check the asked-for layers, or name all but the head. Workers can adapt linear layers only."""
    # PEFT would extend these names to fused experts, and refuses this one in a Mamba block.
    barred = set()
    if any(".experts." in name for name, _ in model.module.named_parameters()):
        barred |= {"gate_proj", "up_proj", "down_proj"}
    if any(name.endswith(".A_log") for name, _ in model.module.named_parameters()):
        barred |= {"out_proj"}
    layers = [name for name in model.linear_layers if name.rpartition(".")[2] not in barred]
    head = model.module.get_output_embeddings()
    offered = sorted(
        {name.rpartition(".")[2] for name in layers if model.module.get_submodule(name) is not head}
    )
    for target in asked or []:
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            raise InvalidInput(
                f"target_modules: {target} is not one of the linear layers: {', '.join(offered)}"
            )
    return asked or offered


def set_gradient_checkpointing(model: LanguageModel, enabled: bool) -> None:
    """transformers' own switch works only in training mode, which would also turn dropout on."""
    layer: Any
    for layer in model.module.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            vars(layer).pop("forward", None)
            if enabled:
                vars(layer)["forward"] = partial(checkpoint, layer.forward, use_reentrant=False)
