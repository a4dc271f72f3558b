"""What planning needs to know of a model, from its config and the shapes of its tensors."""

import math
import re
from dataclasses import dataclass
from typing import Any

from arbor.protocol.adapter_files import NOT_FOR_TEXT
from arbor.protocol.adapter_targets import adaptable, tail
from arbor.store.weights import Shapes

HEAD = "lm_head"
_IN_A_LAYER = re.compile(r"\.\d+\.")
# These have matrices as linear layers do, but are experts or their routers.
_OF_EXPERTS = re.compile(r"\.experts\.|\.(gate|router)\.weight")


@dataclass(frozen=True)
class ModelSize:
    """Counts of numbers, whose bytes depend on the dtype."""

    # The class that its config names, such as `LlamaForCausalLM`.
    architecture: str
    parameters: int
    # Those outside the layers: the embeddings and the head.
    outer: int
    # Those within the layers that one token passes through, which in a mixture is not all.
    active_parameters: int
    layers: int
    hidden: int
    context_length: int
    heads: int
    key_heads: int
    head_size: int
    # The layers that keep keys and values. The others are recurrent, or have only an MLP.
    attention_layers: int
    # What such a layer keeps of a token instead, where it has multi-head latent attention. Otherwise 0.
    latent: int
    # What all the recurrent layers keep of one sequence.
    recurrent_state: int
    # What the largest layer keeps of a token for the backward pass.
    layer_activations: int
    # The same on a GPU, where small operations are compiled and a delta rule has a fused kernel.
    fused_layer_activations: int
    # The inputs plus the outputs of each layer that an adapter can cover.
    linear_layers: dict[str, int]
    ties_embeddings: bool = False
    # Whether YaRN stretches the context beyond the config's `max_position_embeddings`.
    has_yarn: bool = False
    # Both are 0 unless it is a mixture whose routers transformers can report on.
    experts: int = 0
    router_aux_loss_coef: float = 0

    @property
    def keys_and_values(self) -> int:
        """Of one token in all layers, as Arbor's own attention keeps them."""
        return 2 * self.attention_layers * self.key_heads * self.head_size

    @property
    def layer_names(self) -> frozenset[str]:
        """Such as `q_proj`."""
        return frozenset(map(tail, self.linear_layers))


def size_of(whole_config: Any, shapes: Shapes) -> ModelSize:
    config = whole_config.get_text_config()
    ties_embeddings = bool(getattr(config, "tie_word_embeddings", False))
    if ties_embeddings:  # Some files hold a copy, which nothing loads.
        shapes = {name: shape for name, shape in shapes.items() if name != f"{HEAD}.weight"}
    hidden, layers = config.hidden_size, config.num_hidden_layers
    heads = _setting(config, "num_attention_heads") or 1
    key_heads = _setting(config, "num_key_value_heads") or heads
    latent = _setting(config, "kv_lora_rank") and config.kv_lora_rank + config.qk_rope_head_dim
    head_size = _setting(config, "qk_head_dim", "head_dim") or hidden // heads
    kinds = getattr(config, "layer_types", None) or ["attention"] * layers
    text = {name: shape for name, shape in shapes.items() if not NOT_FOR_TEXT.search(name)}
    # A recurrent layer is known by its decay. Its inner width is what its last matrix takes in.
    inner = [
        text.get(name.replace("A_log", "out_proj.weight"), (hidden,))[-1] for name in text if "A_log" in name
    ]
    state_size = (
        _setting(config, "linear_key_head_dim", "ssm_state_size", "mamba_d_state", "state_size") or 128
    )
    convolutions = sum(math.prod(shape) for name, shape in text.items() if "conv" in name and len(shape) == 3)
    matrices = {
        name.removesuffix(".weight"): sum(shape)
        for name, shape in text.items()
        if len(shape) == 2
        and name.endswith(".weight")
        and _IN_A_LAYER.search(name)
        and not _OF_EXPERTS.search(name)
    }
    # Fitted to the trainer's peak.
    attention = (heads + key_heads) * head_size
    recurrent = max(inner, default=0)
    width, routed = _mlp_widths(config, text)
    plain = 8 * hidden + 5 * attention + 40 * recurrent + 4 * width + routed
    is_delta_rule = _setting(config, "linear_key_head_dim")
    fused = 5 * hidden + 7 * attention // 2 + (10 if is_delta_rule else 40) * recurrent + 3 * width + routed
    experts = _setting(config, "num_experts", "num_local_experts", "n_routed_experts") or 1
    used = min(1, _setting(config, "num_experts_per_tok", "top_k_experts") / experts) or 1
    inside = {name: math.prod(shape) for name, shape in text.items() if _IN_A_LAYER.search(name)}
    positions = _setting(config, "max_position_embeddings")
    stretched = _context_under_yarn(config)
    has_routers = experts > 1 and hasattr(config, "output_router_logits")
    return ModelSize(
        architecture=next(iter(whole_config.architectures or []), ""),
        # MXFP4 packs two weights into each number of its blocks.
        parameters=sum(
            math.prod(shape) * (2 if name.endswith("_blocks") else 1) for name, shape in shapes.items()
        ),
        outer=sum(math.prod(shape) for name, shape in shapes.items() if not _IN_A_LAYER.search(name)),
        active_parameters=int(sum(n * used if ".experts." in name else n for name, n in inside.items())) or 1,
        layers=layers,
        hidden=hidden,
        context_length=max(positions, stretched),
        ties_embeddings=ties_embeddings,
        has_yarn=stretched > positions,
        experts=experts if has_routers else 0,
        router_aux_loss_coef=getattr(config, "router_aux_loss_coef", 0) if has_routers else 0,
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        attention_layers=sum(
            kind not in ("linear_attention", "mamba", "conv", "mlp", "moe") for kind in kinds
        ),
        latent=latent,
        recurrent_state=sum(inner) * state_size + convolutions,
        layer_activations=plain,
        fused_layer_activations=fused,
        linear_layers={name: matrices[name] for name in adaptable(matrices, text)}
        | {HEAD: hidden + config.vocab_size},
    )


def _context_under_yarn(config: Any) -> int:
    """Model cards have their users add YaRN to config.json, and leave `max_position_embeddings` as it is."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "yarn":
        return 0
    original = rope.get("original_max_position_embeddings") or config.max_position_embeddings
    return int(original * (rope.get("factor") or 1))


def _mlp_widths(config: Any, shapes: Shapes) -> tuple[int, int]:
    """The width that one token passes through, and the numbers that routing it to experts keeps."""
    width: int = _setting(config, "intermediate_size") or 4 * config.hidden_size
    if not any(".experts." in name for name in shapes):
        return width, 0
    chosen = _setting(config, "num_experts_per_tok", "top_k_experts") or 1
    expert_width = _setting(config, "moe_intermediate_size") or width
    shared_experts = _setting(config, "n_shared_experts")
    shared = _setting(config, "shared_expert_intermediate_size") or shared_experts * expert_width
    return shared + chosen * expert_width, int(1.5 * chosen * config.hidden_size)


def _setting(config: Any, *names: str) -> int:
    """Architectures name a setting differently, and a few give it for each layer. The largest, or 0."""
    layers = config.per_layer_config if config.is_heterogeneous else [config]
    values = [next(filter(None, (getattr(layer, name, None) for name in names)), 0) for layer in layers]
    return int(max(max(value) if isinstance(value, list) else value for value in values))
