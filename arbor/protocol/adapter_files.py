"""What PEFT's files say of a LoRA adapter, for every process that reads them."""

import math
import re
from collections.abc import Mapping
from typing import Any

# Prefixes of tensor names that transformers adds or drops, depending on the class that loads a model.
_WRAPPERS = re.compile(r"^((model|transformer|language_model|gpt_neox|backbone)\.)+")
_MATRIX = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# Matches the names of a model's parts that text never passes through, such as a vision tower.
NOT_FOR_TEXT = re.compile(r"mtp|visual|vision|audio|multi_modal")
_PEFT_DEFAULTS = {"r": 8, "lora_alpha": 8}
# The name of a mixture's routed experts, both as a module in transformers and in `target_modules`.
EXPERTS = "experts"
# PEFT wraps the experts once for each of their two projections, and so names the first by this suffix.
_INNER = ".base_layer"


def bare_name(name: str) -> str:
    """A layer's or a tensor's name without the prefixes that depend on the class that loaded the model."""
    return _WRAPPERS.sub("", name)


def names_layer(target: str, layer: str) -> bool:
    """Whether an entry of PEFT's `target_modules` matches a layer's full name."""
    return f".{module_of(layer)}".endswith(f".{target}")


def stack_names(experts: str) -> tuple[str, str]:
    """The names of the experts' two projections. Each is a *stack*: one linear layer for every expert."""
    return experts + _INNER, experts


def module_of(layer: str) -> str:
    return layer.removesuffix(_INNER)


def is_stack(layer: str) -> bool:
    return names_layer(EXPERTS, layer)


def matrix_names(layer: str) -> tuple[str, str]:
    return f"base_model.model.{layer}.lora_A.weight", f"base_model.model.{layer}.lora_B.weight"


def layer_of(tensor_name: str) -> str | None:
    """The name of the layer that a LoRA matrix adapts, or None if the tensor is no LoRA matrix."""
    return found[1] if (found := _MATRIX.fullmatch(tensor_name)) else None


def rank_and_alpha(config: Mapping[str, Any]) -> tuple[int, float]:
    settings = _PEFT_DEFAULTS | dict(config)
    return int(settings["r"]), float(settings["lora_alpha"])


def scale_of(config: Mapping[str, Any]) -> float:
    rank, alpha = rank_and_alpha(config)
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
