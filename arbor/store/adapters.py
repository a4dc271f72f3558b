"""Checking that Arbor would compute the same with a saved LoRA adapter as PEFT does."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import regex

from arbor.errors import InvalidInput
from arbor.protocol.adapter_files import (
    NOT_FOR_TEXT,
    bare_name,
    is_stack,
    layer_of,
    matrix_names,
    module_of,
    names_layer,
    rank_and_alpha,
    stack_names,
)
from arbor.protocol.adapter_targets import tail
from arbor.protocol.filenames import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from arbor.store.weights import Shapes, shapes_in

# Keys of adapter_config.json that may have any value. A key that this module lists nowhere must be off.
_SAFE_AT_ANY_VALUE = {
    *("r", "lora_alpha", "use_rslora", "base_model_name_or_path", "revision"),
    # PEFT settings that only choose which layers are adapted.
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    # PEFT settings that are labels, or matter only while PEFT itself trains or loads the adapter.
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "runtime_config", "lora_dropout"),
    *("fan_in_fan_out", "ensure_weight_tying", "megatron_core", "use_qalora", "qalora_group_size"),
    # PEFT settings that act only through `init_lora_weights`, whose value is checked separately.
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
}
_SAFE_VALUES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    # Most other ways to initialise an adapter change the base model's weights too, and so are refused.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal", "nora"),
}
# PEFT settings that only add tensors to the adapter's file. They are safe if the file has no such tensors.
_ADDING_TENSORS = ("modules_to_save", "trainable_token_indices", "lora_bias", "bias")
_PATTERN_SECONDS = 1


@dataclass(frozen=True)
class SavedAdapter:
    folder: Path
    config: dict[str, Any]
    # The adapted layers, under their names in the adapter's file, without any for images or audio.
    layers: list[str]
    shapes: Shapes

    @property
    def rank(self) -> int:
        return rank_and_alpha(self.config)[0]

    @property
    def target_modules(self) -> list[str]:
        return sorted(set(map(tail, self.layers)))


def check_adapter(folder: Path, base: Shapes) -> SavedAdapter:
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    if unsafe := [name for name, value in config.items() if not _is_safe(name, value)]:
        settings = ", ".join(f"{name}={json.dumps(config[name])[:60]}" for name in unsafe)
        raise InvalidInput(f"{folder}: adapters with {settings} are not supported; merge it with PEFT first")
    if not (folder / ADAPTER_WEIGHTS).is_file() or not (shapes := shapes_in(folder / ADAPTER_WEIGHTS)):
        raise InvalidInput(f"{folder} has no adapter weights in {ADAPTER_WEIGHTS}")
    if other := next((name for name in shapes if not layer_of(name)), None):
        raise InvalidInput(
            f"{folder}: {other} is not a LoRA matrix of a linear layer; {_why_unsupported(other, config)}"
        )
    layers = sorted({layer for layer in map(layer_of, shapes) if layer and not NOT_FOR_TEXT.search(layer)})
    if not layers:
        raise InvalidInput(f"{folder}: its target_modules has no layer that text passes through")
    adapter = SavedAdapter(folder, config, layers, shapes)
    for layer in layers:
        (_check_stack if is_stack(layer) else _check_layer)(adapter, layer, base)
    return adapter


def _is_safe(name: str, value: object) -> bool:
    if name in _SAFE_VALUES:
        return value in _SAFE_VALUES[name]
    return name in _SAFE_AT_ANY_VALUE or name in _ADDING_TENSORS or not value


def _why_unsupported(tensor: str, config: dict[str, Any]) -> str:
    if settings := [name for name in _ADDING_TENSORS if config.get(name) not in (None, False, "none", [])]:
        return f"adapters with {' or '.join(settings)} are not supported"
    if tensor.endswith(".base_layer.weight"):
        return "with the head or the embeddings in target_modules, save it with save_embedding_layers=False"
    return "neither embeddings in target_modules nor a resized vocabulary are supported"


def _check_layer(adapter: SavedAdapter, layer: str, base: Shapes) -> None:
    name, rank = bare_name(layer), adapter.rank
    # An output head that is tied to the embeddings has no tensor of its own, so use the embeddings' shape.
    tied = base.get("embed_tokens.weight") or base.get("wte.weight") if name == "lm_head" else None
    weight = base.get(f"{name}.weight", tied) or ()
    found = tuple(map(adapter.shapes.get, matrix_names(layer)))
    # GPT-2 stores its weights transposed, so an adapter's matrices may fit a weight either way round.
    if len(weight) != 2 or found not in [((rank, i), (o, rank)) for o, i in (weight, weight[::-1])]:
        raise InvalidInput(f"{adapter.folder}: {layer} does not fit a layer of the model at rank {rank}")
    if _matches(adapter.config.get("target_parameters") or [], f"{layer}.weight"):
        raise InvalidInput(
            f"{adapter.folder}: its target_parameters may name only experts, and {layer} is none; "
            "merge it with PEFT first"
        )
    if setting := _setting_that_excludes(layer, adapter.config):
        raise InvalidInput(f"{adapter.folder} has matrices for {layer}, which its {setting} leaves out")


def _check_stack(adapter: SavedAdapter, layer: str, base: Shapes) -> None:
    """Check what the files can tell. They name and split experts in many ways, so workers check the sizes."""
    down, up = (adapter.shapes.get(name, ()) for name in matrix_names(layer))
    if len(down) != 2 or up[1:] != down[:1] or down[0] % adapter.rank:
        raise InvalidInput(
            f"{adapter.folder}: {layer} does not fit the model's experts at rank {adapter.rank}"
        )
    # PEFT names a projection's matrices by how many are adapted, so they are known only if both are.
    experts, targets = module_of(layer), adapter.config.get("target_parameters") or []
    first, second = (
        any(_matches(targets, f"{experts}.{name}") for name in names)
        for names in (["gate_up_proj", "up_proj"], ["down_proj"])
    )
    if not (first and second and set(stack_names(experts)) <= set(adapter.layers)):
        raise InvalidInput(
            f"{adapter.folder}: its target_parameters must have both projections of {experts}; "
            "merge it with PEFT first"
        )


def _setting_that_excludes(layer: str, config: dict[str, Any]) -> str | None:
    """The name of the setting, if any, that would make PEFT ignore the adapter's matrices for this layer."""
    targets, numbers = config.get("target_modules"), config.get("layers_to_transform")
    if _matches(config.get("exclude_modules") or [], layer):
        return "exclude_modules"
    if targets not in (None, "all-linear") and not _matches(targets, layer):
        return "target_modules"
    if numbers in (None, []) or not isinstance(targets, list) or layer in targets:
        return None
    wanted = map(str, numbers if isinstance(numbers, list) else [numbers])
    return None if set(wanted) & set(layer.split(".")) else "layers_to_transform"


def _matches(modules: str | list[str], layer: str) -> bool:
    if isinstance(modules, str):
        return bool(regex.fullmatch(modules, layer, timeout=_PATTERN_SECONDS))
    return any(names_layer(module, layer) for module in modules)
