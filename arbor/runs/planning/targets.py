"""The layers that a run's adapter covers, as far as the model's files tell."""

from arbor.config.run import LoraOptions
from arbor.protocol.adapter_files import EXPERTS, bare_name, names_layer
from arbor.protocol.adapter_targets import GROUPS, in_groups, tail
from arbor.sampling.models.size import HEAD, ModelSize


def adapted_layers(size: ModelSize, adapter: LoraOptions) -> set[str]:
    """The names of the layers that an adapter covers. The trainer refuses a target that fits no layer."""
    grouped, names = _grouped_and_named(size, adapter)
    return grouped.union(*(_layers_named(size, name) for name in names))


def unknown_targets(size: ModelSize, adapter: LoraOptions) -> list[str]:
    return [name for name in _grouped_and_named(size, adapter)[1] if not _layers_named(size, name)]


def _layers_named(size: ModelSize, name: str) -> set[str]:
    return {layer for layer in size.linear_layers if names_layer(bare_name(name), layer)}


def narrowed_to_served(size: ModelSize, adapter: LoraOptions, served: frozenset[str]) -> LoraOptions:
    """Narrow LoRA targets like `all-linear` to the layers that the inference engine can adapt, if any."""
    grouped, names = _grouped_and_named(size, adapter)
    kept = set(map(tail, grouped)) & served
    if not kept or kept == set(map(tail, grouped)):
        return adapter
    return adapter.model_copy(update={"target_modules": sorted(kept) + names})


def wants_experts(adapter: LoraOptions) -> bool:
    """Whether a shorthand in the targets stands for the experts too, where they can be had."""
    return adapter.target_modules == "all-linear" or "all-mlp" in adapter.target_modules


def with_experts(adapter: LoraOptions) -> LoraOptions:
    targets = GROUPS if adapter.target_modules == "all-linear" else adapter.target_modules
    return adapter.model_copy(update={"target_modules": list(dict.fromkeys([*targets, EXPERTS]))})


def _grouped_and_named(size: ModelSize, adapter: LoraOptions) -> tuple[set[str], list[str]]:
    """Split LoRA targets into the layers that shorthands like `all-linear` cover, and the other names."""
    targets = GROUPS if adapter.target_modules == "all-linear" else adapter.target_modules
    return in_groups(size.linear_layers.keys() - {HEAD}, targets), [t for t in targets if t not in GROUPS]
