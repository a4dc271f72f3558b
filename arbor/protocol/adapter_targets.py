"""Resolving a LoRA adapter's `target_modules` to linear layers, for both memory planning and training."""

import re
from collections.abc import Collection, Iterable

from arbor.protocol.adapter_files import is_stack, module_of

# Entries of `target_modules` that stand for many layers at once. Neither has the head or any experts: a new
# run's options name the experts apart, if the engine serves them and the memory holds them.
GROUPS = ("all-attention", "all-mlp")
_IN_MLP = re.compile(r"mlp|feed_forward|ffn|moe|\.fc\d")


def tail(layer: str, parts: int = 1) -> str:
    return ".".join(module_of(layer).split(".")[-parts:])


def adaptable(layers: Iterable[str], tensor_names: Collection[str]) -> list[str]:
    """Drop layers that PEFT cannot adapt: MLP layers named like fused experts, and Mamba's `out_proj`."""
    barred = set()
    if any(".experts." in name for name in tensor_names):
        barred |= {"gate_proj", "up_proj", "down_proj"}
    if any(name.endswith(".A_log") for name in tensor_names):
        barred |= {"out_proj"}
    return [layer for layer in layers if tail(layer) not in barred]


def in_groups(layers: Iterable[str], targets: Collection[str]) -> set[str]:
    attention, mlp = GROUPS
    layers = [layer for layer in layers if not is_stack(layer)]
    return {layer for layer in layers if (mlp if _IN_MLP.search(layer) else attention) in targets}
