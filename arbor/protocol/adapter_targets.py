"""Which linear layers an adapter's `target_modules` stands for, in the planner and in the trainer alike."""

import re
from collections.abc import Collection, Iterable

# Each stands for several layers, none of which is the head.
GROUPS = ("all-attention", "all-mlp")
_IN_MLP = re.compile(r"mlp|feed_forward|ffn|moe|\.fc\d")


def tail(layer: str, parts: int = 1) -> str:
    return ".".join(layer.split(".")[-parts:])


def adaptable(layers: Iterable[str], tensor_names: Collection[str]) -> list[str]:
    """PEFT would apply the MLP's names to fused experts too, and refuses `out_proj` in a Mamba block."""
    barred = set()
    if any(".experts." in name for name in tensor_names):
        barred |= {"gate_proj", "up_proj", "down_proj"}
    if any(name.endswith(".A_log") for name in tensor_names):
        barred |= {"out_proj"}
    return [layer for layer in layers if tail(layer) not in barred]


def in_groups(layers: Iterable[str], targets: Collection[str]) -> set[str]:
    attention, mlp = GROUPS
    return {layer for layer in layers if (mlp if _IN_MLP.search(layer) else attention) in targets}
