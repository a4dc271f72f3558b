"""Computing with a transformers causal language model, as a backbone and a head."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from arbor.modeling.adapters import Adaptable, AdaptedLayer, Adapter, mix_in
from arbor.modeling.experts import AdaptedExperts, is_experts
from arbor.modeling.fast_paths import FastPaths
from arbor.modeling.tensors import send
from arbor.modeling.tree_pass import TreePass
from arbor.protocol.adapter_files import stack_names

TokenIds = Sequence[int] | NDArray[Any] | Tensor


@dataclass(frozen=True)
class LogitTransform:
    """What an architecture does to its head's outputs to make them logits."""

    scale: float
    cap: float | None

    @classmethod
    def of(cls, config: Any) -> Self:
        scale = getattr(config, "logit_scale", None) or getattr(config, "lm_head_multiplier", None) or 1
        divisor = getattr(config, "logits_scaling", None) or 1
        return cls(scale / divisor, getattr(config, "final_logit_softcapping", None))

    def __call__(self, outputs: Tensor) -> Tensor:
        logits = outputs.float() if self.scale == 1 else outputs.float() * self.scale
        return torch.tanh(logits / self.cap) * self.cap if self.cap else logits


class Network:
    """Computes hidden states apart from logits, so that callers pay for logits only where they need them."""

    def __init__(self, module: Any, dtype: torch.dtype, device: torch.device) -> None:
        self.module, self.dtype, self.device = module, dtype, device
        self.config = module.config.get_text_config()
        self._decoder = next(m for m in module.children() if isinstance(m, transformers.PreTrainedModel))
        # GPT-2's check for unmasked padding waits for the device, and Arbor never passes such padding.
        vars(self._decoder)["warn_if_padding_and_no_attention_mask"] = lambda *_: None
        self.linear_layers: dict[str, Adaptable] = {}
        for name, part in module.named_modules():
            # Some routers of experts subclass Linear but return a tuple, so no adapter can add to them.
            if isinstance(part, nn.Linear | Conv1D) and "Router" not in type(part).__name__:
                self.linear_layers[name] = mix_in(AdaptedLayer, part)
            elif is_experts(part):
                self.linear_layers.update(
                    zip(stack_names(name), AdaptedExperts.convert(part).stacks, strict=True)
                )
        self.head = module.get_output_embeddings()
        self._adapter = Adapter()
        # Whether logits keep the precision that 16 bits would round away.
        self.fp32_head = False
        self.logit_transform = LogitTransform.of(self.config)
        self.fast_paths = FastPaths()
        window = getattr(self.config, "sliding_window", None)
        self.layer_types = getattr(self.config, "layer_types", None) or (
            ["sliding_attention" if window else "full_attention"] * self.config.num_hidden_layers
        )
        self._windows = [window if kind == "sliding_attention" else None for kind in self.layer_types]

    @property
    def adapter(self) -> Adapter:
        """The LoRA adapter that later passes apply. It is never merged into the weights."""
        return self._adapter

    @adapter.setter
    def adapter(self, adapter: Adapter) -> None:
        if adapter is not self._adapter:
            self._adapter = adapter
            for layer in self.linear_layers.values():
                layer.use(adapter)

    def tree_states(
        self, tokens: TokenIds, tree: TreePass, router_logits: list[Tensor] | None = None
    ) -> Tensor:
        """Final hidden states, [tokens, hidden], of a prefix tree of sequences flattened into `tokens`."""
        positions = send(tree.attention.positions, self.device)[None]
        arguments = {"position_ids": positions, "use_cache": False, "windows": self._windows}
        tree.fast_paths = self.fast_paths
        with tree.running():
            states, _ = self._backbone(tokens, router_logits, **arguments)
        return states

    def row_states(
        self, tokens: TokenIds, past: dict[str, Any] | None = None, router_logits: list[Tensor] | None = None
    ) -> Tensor:
        """Final hidden states of one plain sequence. `past` carries the model's own cache between calls."""
        states, cache = self._backbone(tokens, router_logits, use_cache=past is not None, **(past or {}))
        if past is not None:
            past.update(cache)
        return states

    def _backbone(
        self, tokens: TokenIds, router_logits: list[Tensor] | None, **arguments: Any
    ) -> tuple[Tensor, dict[str, Any]]:
        """Returns hidden states and cache. A list in `router_logits` gains each layer's [tokens, experts]."""
        if router_logits is not None:
            arguments["output_router_logits"] = True
        output = self._decoder(input_ids=send(tokens, self.device, torch.int64)[None], **arguments)
        if router_logits is not None:
            router_logits += output.router_logits
        # Architectures name their cache differently, but each takes it back under the name it gave.
        cache = {name: value for name, value in output.items() if isinstance(value, transformers.Cache)}
        return output.last_hidden_state.squeeze(0), cache

    def logits(self, states: Tensor) -> Tensor:
        return self.logit_transform(self.head_outputs(states))

    def head_outputs(self, states: Tensor) -> Tensor:
        head = self.head
        rounded: Tensor = head(states)
        if not self.fp32_head or rounded.dtype == torch.float32:
            return rounded
        # Kernels sum in fp32 and round last, so a second product that subtracts the first gives what rounding
        # lost. This correction needs no fp32 copy of the head, and no gradient of its own.
        with torch.no_grad():
            is_bare = head.bias is None and head not in self.adapter.matrices
            product = rounded if is_bare else states.to(rounded.dtype) @ head.weight.to(rounded.dtype).T
            lost = torch.addmm(product, states, head.weight.T, beta=-1)
        return rounded.float() + lost
