"""Which layers an adapter covers. Workers can adapt linear layers only."""

import re

from arbor.errors import InvalidInput
from arbor.modeling.model import LanguageModel
from arbor.protocol.adapter_files import names_layer

_IN_MLP = re.compile(r"mlp|feed_forward|ffn|moe|\.fc\d")


def target_names(model: LanguageModel, asked: list[str] | None) -> list[str]:
    """The asked-for layers as PEFT's `target_modules`. By default, all but the head."""
    # PEFT would apply the MLP's names to fused experts too, and refuses `out_proj` in a Mamba block.
    barred = set()
    if any(".experts." in name for name, _ in model.module.named_parameters()):
        barred |= {"gate_proj", "up_proj", "down_proj"}
    if any(name.endswith(".A_log") for name, _ in model.module.named_parameters()):
        barred |= {"out_proj"}
    layers = [name for name in model.linear_layers if _tail(name) not in barred]
    body = {name for name in layers if model.linear_layers[name] is not model.module.get_output_embeddings()}
    mlp = set(filter(_IN_MLP.search, body))
    parts = {"all-attention": body - mlp, "all-mlp": mlp}

    chosen = set().union(*(part for name, part in parts.items() if asked is None or name in asked))
    # A name that also fits an unchosen layer gets its parent's too: GPT-2 has attn.c_proj and mlp.c_proj.
    ambiguous = set(map(_tail, body - chosen))
    targets = sorted({_tail(name, 2 if _tail(name) in ambiguous else 1) for name in chosen})
    targets += [target for target in asked or [] if target not in parts]
    offered = ", ".join(sorted(set(map(_tail, body))))
    for target in targets or asked or []:
        if not any(names_layer(target, name) for name in layers):
            raise InvalidInput(f"target_modules: {target} is not one of the linear layers: {offered}")
    return targets


def _tail(layer: str, parts: int = 1) -> str:
    return ".".join(layer.split(".")[-parts:])
