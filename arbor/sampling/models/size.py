"""A model's dimensions for estimating its memory, read from its config and the shapes of its tensors."""

import math
import re
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from arbor.config.basics import BYTES, NF4_BLOCK, DType, Quantization
from arbor.protocol.adapter_files import EXPERTS, NOT_FOR_TEXT, bare_name
from arbor.protocol.adapter_targets import adaptable, tail
from arbor.store.weights import Shapes

HEAD = "lm_head"
_IN_A_LAYER = re.compile(r"\.\d+\.")
# Matches the tensors of experts and their routers, which look like linear layers but are none.
_OF_EXPERTS = re.compile(r"\.experts\.|\.(gate|router)\.weight")


@dataclass(frozen=True)
class ModelSize:
    """A model's dimensions. Sizes count numbers and not bytes, since bytes depend on the dtype."""

    # The class that the model's config names, such as `LlamaForCausalLM`.
    architecture: str
    parameters: int
    # The number of parameters outside the layers: the embeddings and the head.
    outer: int
    # The number of parameters in the layers that one token uses, which leaves out unchosen experts.
    active_parameters: int
    layers: int
    hidden: int
    context_length: int
    heads: int
    key_heads: int
    head_size: int
    # The number of layers that cache keys and values. The other layers are recurrent, or have only an MLP.
    attention_layers: int
    # The numbers that a layer with multi-head latent attention caches for a token, or 0 for other models.
    latent: int
    # The size of the state that all the recurrent layers together keep for one sequence.
    recurrent_state: int
    # The size of the activations that the largest layer keeps of one token for the backward pass.
    layer_activations: int
    # A layer's activations per token on a GPU, where compiled and fused kernels keep fewer for backward.
    fused_layer_activations: int
    # For each linear layer that can take an adapter, its input width plus its output width. A layer's experts
    # count as one, with the sum over all their projections.
    linear_layers: dict[str, int]
    # The number of parameters that 4 bits can hold: those of the layers' linear layers, but for experts.
    quantisable: int = 0
    quantization: Quantization | None = None
    # What an adapter on the experts adds to a layer's activations: the inputs of both projections.
    experts_inputs: int = 0
    ties_embeddings: bool = False
    # Whether YaRN stretches the context beyond the config's `max_position_embeddings`.
    has_yarn: bool = False
    # The number of experts and the weight of their balancing loss, or 0 for a model without router logits.
    experts: int = 0
    router_aux_loss_coef: float = 0

    def quantised(self, quantization: Quantization | None) -> "ModelSize":
        return replace(self, quantization=quantization) if quantization else self

    @property
    def in_4_bits(self) -> int:
        return self.quantisable if self.quantization else 0

    def weight_bytes(self, dtype: DType) -> float:
        return (self.parameters - self.in_4_bits) * BYTES[dtype] + self.in_4_bits * (1 / 2 + 4 / NF4_BLOCK)

    def unpacking_bytes(self, dtype: DType) -> float:
        """The memory in which kernels expand 4-bit weights, which is at most one layer's."""
        return self.in_4_bits / self.layers * BYTES[dtype]

    @property
    def has_mamba_1(self) -> bool:
        """Such layers compute a sequence only whole, and read their linear layers' weights directly."""
        return "dt_proj" in self.layer_names

    @property
    def keys_and_values(self) -> int:
        """The size of one token's keys and values in all layers, as Arbor's own attention caches them."""
        return 2 * self.attention_layers * self.key_heads * self.head_size

    @property
    def layer_names(self) -> frozenset[str]:
        """The short names of the linear layers that can take an adapter, such as `q_proj`."""
        return frozenset(map(tail, self.linear_layers))


def size_of(whole_config: Any, shapes: Shapes) -> ModelSize:
    config = whole_config.get_text_config()
    ties_embeddings = bool(getattr(config, "tie_word_embeddings", False))
    if ties_embeddings:  # Some files hold a copy of the tied head, which is never loaded.
        shapes = {name: shape for name, shape in shapes.items() if name != f"{HEAD}.weight"}
    hidden, layers = config.hidden_size, config.num_hidden_layers
    heads = _setting(config, "num_attention_heads") or 1
    key_heads = _setting(config, "num_key_value_heads") or heads
    latent = _setting(config, "kv_lora_rank") and config.kv_lora_rank + config.qk_rope_head_dim
    head_size = _setting(config, "qk_head_dim", "head_dim") or hidden // heads
    kinds = getattr(config, "layer_types", None) or ["attention"] * layers
    text = {name: shape for name, shape in shapes.items() if not NOT_FOR_TEXT.search(name)}
    # Only recurrent layers have the decay `A_log`. Their inner width is the input width of their `out_proj`.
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
    attention = (heads + key_heads) * head_size
    recurrent = max(inner, default=0)
    width, routed = _mlp_widths(config, text)
    # Estimate a layer's activations per token, with factors fitted to the trainer's measured peak memory.
    plain = 8 * hidden + 5 * attention + 40 * recurrent + 4 * width + routed
    is_delta_rule = _setting(config, "linear_key_head_dim")
    fused = 9 * hidden // 2 + 3 * attention + (10 if is_delta_rule else 40) * recurrent + 3 * width + routed
    experts = _setting(config, "num_experts", "num_local_experts", "n_routed_experts") or 1
    used = min(1, _setting(config, "num_experts_per_tok", "top_k_experts") / experts) or 1
    inside = {name: math.prod(shape) for name, shape in text.items() if _IN_A_LAYER.search(name)}
    positions = _setting(config, "max_position_embeddings")
    stretched = _context_under_yarn(config)
    has_routers = experts > 1 and hasattr(config, "output_router_logits")
    quantised = quantization_config(whole_config)
    skipped = [f".{bare_name(name)}." for name in quantised.get("llm_int8_skip_modules") or []]
    stacks: dict[str, int] = {}
    expert_width = _setting(config, "moe_intermediate_size", "intermediate_size")
    if experts > 1 and _has_stacked_experts(config):
        # Some families' files have no name for the experts, but only stacks with an axis for them.
        named = {name.partition(".experts.")[0] for name in text if ".experts." in name}
        stacked = {name.rsplit(".", 2)[0] for name, shape in text.items() if shape[:-2] == (experts,)}
        parents = named or stacked
        stacks = {f"{parent}.{EXPERTS}": experts * (2 * hidden + 3 * expert_width) for parent in parents}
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
        | stacks
        | {HEAD: hidden + config.vocab_size},
        quantisable=sum(
            inside[f"{name}.weight"] for name in matrices if not any(each in f".{name}." for each in skipped)
        ),
        quantization="nf4" if quant_method(whole_config) == "nf4" else None,
        experts_inputs=round(used * experts) * (hidden + expert_width) if stacks else 0,
    )


def quantization_config(whole_config: Any) -> dict[str, Any]:
    parts = whole_config, whole_config.get_text_config()
    return next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), {})


def quant_method(whole_config: Any) -> str | None:
    """How a model was quantised before it was published, if it was."""
    if not (settings := quantization_config(whole_config)):
        return None
    if settings.get("quant_method") == "bitsandbytes" and settings.get("load_in_4bit"):
        return str(settings.get("bnb_4bit_quant_type", "fp4"))
    return str(settings.get("quant_method", "an unnamed method"))


def _has_stacked_experts(config: Any) -> bool:
    """Whether the model has transformers' interface for experts. Importing its code would load torch."""
    package = Path(str(sys.modules[type(config).__module__].__file__)).parent
    return any(b"@use_experts_implementation" in file.read_bytes() for file in package.glob("modeling_*.py"))


def _context_under_yarn(config: Any) -> int:
    """The context length under YaRN, or 0. Users add YaRN without raising `max_position_embeddings`."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "yarn":
        return 0
    original = rope.get("original_max_position_embeddings") or config.max_position_embeddings
    return int(original * (rope.get("factor") or 1))


def _mlp_widths(config: Any, shapes: Shapes) -> tuple[int, int]:
    """Return the MLP width that one token passes through, and the activations that expert routing adds."""
    width: int = _setting(config, "intermediate_size") or 4 * config.hidden_size
    if not any(".experts." in name for name in shapes):
        return width, 0
    chosen = _setting(config, "num_experts_per_tok", "top_k_experts") or 1
    expert_width = _setting(config, "moe_intermediate_size") or width
    shared_experts = _setting(config, "n_shared_experts")
    shared = _setting(config, "shared_expert_intermediate_size") or shared_experts * expert_width
    return shared + chosen * expert_width, int(1.5 * chosen * config.hidden_size)


def _setting(config: Any, *names: str) -> int:
    """A config's value under the first of `names` that it has, or 0. If layers differ, the largest value."""
    layers = config.per_layer_config if config.is_heterogeneous else [config]
    values = [next(filter(None, (getattr(layer, name, None) for name in names)), 0) for layer in layers]
    return int(max(max(value) if isinstance(value, list) else value for value in values))
