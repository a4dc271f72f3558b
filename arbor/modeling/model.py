"""Loading a causal language model from its folder, for the trainer or the built-in worker."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from arbor.config.basics import DEQUANTISED_FOR_TRAINING
from arbor.errors import InvalidInput
from arbor.modeling import tensors
from arbor.modeling.attention import TreeAttention
from arbor.modeling.blocks import Branch
from arbor.modeling.network import Network, TokenIds
from arbor.modeling.proof import switch_to_trees
from arbor.modeling.tree_pass import RowAttention, TreePass

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

T = TypeVar("T")

transformers.logging.disable_progress_bar()


class LanguageModel(Network):
    """A model loaded from a folder. `takes_trees` says if it can compute a prefix tree of sequences."""

    def __init__(self, folder: Path, dtype: torch.dtype | None, device: torch.device) -> None:
        """If `dtype` is None, the parameters keep their files' dtype and stay memory-mapped."""
        # cuDNN's attention is turned off, since its setup for each new shape takes longer than a pass.
        torch.backends.cuda.enable_cudnn_sdp(False)
        module = _read(folder, dtype).to(device).requires_grad_(False)
        if device.type == "cpu":
            # Memory-mapped tensors are copied, since they would change if someone overwrote their file.
            for tensor in [*module.buffers(), *(module.parameters() if dtype else [])]:
                if not tensor.untyped_storage().resizable():  # Only memory-mapped storage cannot be resized.
                    tensor.data = tensor.data.clone()
        super().__init__(module, dtype or module.dtype, device)
        self.layers = [each for each in module.modules() if isinstance(each, GradientCheckpointingLayer)]
        # Makes the attention for a pass without a KV cache. On CUDA the trainer sets a faster one.
        self.attention: Callable[[list[Branch]], RowAttention] = TreeAttention
        # Whether sequences can be merged into a prefix tree, and whether any layer has a recurrent state.
        self.takes_trees, self.recurrent = switch_to_trees(self)

    @property
    def has_fast_paths(self) -> bool:
        return self.takes_trees and self.device.type in tensors.HAS_FAST_PATHS

    def run(self, compute: Callable[[], T]) -> T:
        """Run one micro-batch's `compute`. The FSDP subclass overrides this to gather its weights first."""
        return compute()

    def sequence_states(self, tokens: TokenIds) -> Tensor:
        """Final hidden states of one whole sequence, through whichever attention the model is set to."""
        if not self.takes_trees:
            return self.row_states(tokens)
        branch = Branch(np.arange(len(tokens)), len(tokens))
        return self.tree_states(tokens, TreePass(self.attention([branch])))

    def read_weights(self, folder: Path) -> dict[str, Tensor]:
        """Read weights to pass to `assign`. Tensors stored in the model's dtype stay memory-mapped."""
        weights: dict[str, Tensor] = _read(folder, self.dtype).state_dict()
        if not tensors.same_shapes(weights, self.module.state_dict()):
            raise InvalidInput(f"{folder} holds a model of another shape")
        return weights

    def assign(self, weights: dict[str, Tensor]) -> None:
        self.module.load_state_dict(weights)


def _read(folder: Path, dtype: torch.dtype | None) -> Any:
    loader: Any = transformers.AutoModelForCausalLM
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    quantised = getattr(config, "quantization_config", None) or {}
    if quantised.get("quant_method") in DEQUANTISED_FOR_TRAINING:
        quantised["dequantize"] = True
    # In older releases of transformers, only eager attention applies a cap on the attention scores.
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    module, report = loader.from_pretrained(
        folder,
        config=config,
        dtype=dtype or "auto",
        attn_implementation="eager" if capped else None,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    # transformers fills missing and mismatched tensors with random numbers, so both are refused.
    if missing := sorted(report["missing_keys"]):
        raise InvalidInput(f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    if mismatched := sorted(report["mismatched_keys"]):
        name, found, expected = mismatched[0]
        raise InvalidInput(
            f"{folder}: its config.json does not describe its weights. "
            f"{name} has the shape {tuple(found)}, where the config makes it {tuple(expected)}"
        )
    if quantised.get("dequantize"):
        # If `_weight_conversions` were kept, older transformers would quantise the weights again on saving.
        vars(module).pop("_weight_conversions", None)
        # Older transformers dequantises MXFP4 weights to bf16 even when fp32 was asked for.
        for parameter in module.parameters() if dtype == torch.float32 else ():
            parameter.data = parameter.data.float()
    # Generation settings are dropped, since transformers refuses to save some that it loads, such as a
    # temperature without do_sample. The server gives a checkpoint the base model's settings.
    module.generation_config = transformers.GenerationConfig(
        eos_token_id=module.generation_config.eos_token_id
    )
    return module
