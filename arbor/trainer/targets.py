"""Which layers an adapter covers. Workers can adapt linear layers only."""

from arbor.errors import InvalidInput
from arbor.modeling.model import LanguageModel
from arbor.protocol.adapter_files import names_layer
from arbor.protocol.adapter_targets import GROUPS, adaptable, in_groups, tail


def target_names(model: LanguageModel, asked: list[str] | None) -> list[str]:
    """The layers in `asked` as PEFT's `target_modules`. None asks for `all-attention` and `all-mlp`."""
    layers = adaptable(model.linear_layers, dict(model.module.named_parameters()))
    body = {name for name in layers if model.linear_layers[name] is not model.head}
    chosen = in_groups(body, asked or GROUPS)
    # A name that also fits an unchosen layer is qualified, as GPT-2 has attn.c_proj and mlp.c_proj.
    ambiguous = set(map(tail, body - chosen))
    targets = sorted({tail(name, 2 if tail(name) in ambiguous else 1) for name in chosen})
    targets += [target for target in asked or [] if target not in GROUPS]
    offered = ", ".join(sorted(set(map(tail, body))))
    for target in targets or asked or []:
        if not any(names_layer(target, name) for name in layers):
            raise InvalidInput(f"target_modules: {target} is not one of the linear layers: {offered}")
    return targets
