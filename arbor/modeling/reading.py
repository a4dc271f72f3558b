"""Building a transformers model from its folder."""

from pathlib import Path
from typing import Any

import torch
import transformers

from arbor.config.basics import DEQUANTISED_FOR_TRAINING, Quantization
from arbor.errors import InvalidInput
from arbor.modeling.nf4 import take_over_layers
from arbor.modeling.tensors import empty_cache

CPU = torch.device("cpu")

transformers.logging.disable_progress_bar()


def read_module(
    folder: Path,
    dtype: torch.dtype | None,
    quantization: Quantization | None = None,
    device: torch.device = CPU,
) -> Any:
    """The model on the CPU. `device` only does the work of quantising it, unless it was published so."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    quantised = getattr(config, "quantization_config", None) or {}
    if quantised.get("quant_method") in DEQUANTISED_FOR_TRAINING:
        quantised["dequantize"] = True
    in_4_bits, read_as = dict[str, Any](), dtype
    if quantised.get("quant_method") == "bitsandbytes":
        in_4_bits = {"device_map": {"": CPU}}
    elif quantization:
        settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=quantization)
        in_4_bits = {"device_map": {"": device}, "quantization_config": settings}
        # Rounding the weights first would give each precision other codes.
        read_as = torch.float32 if config.dtype in (None, torch.float32) else dtype
    loader: Any = transformers.AutoModelForCausalLM
    module, report = loader.from_pretrained(
        folder,
        config=config,
        dtype=read_as or "auto",
        attn_implementation=_attention_for(config),
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        **in_4_bits,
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
    # The weights that stay unquantised may still be in the dtype of their files.
    if dtype and (dtype != read_as or (quantised and (dtype == torch.float32 or in_4_bits))):
        for parameter in module.parameters():
            if parameter.is_floating_point() and not hasattr(parameter, "quant_state"):
                parameter.data = parameter.data.to(dtype)
    if in_4_bits:
        take_over_layers(module, dtype or module.dtype)
        module.to(CPU)
        empty_cache(device)
    # Generation settings are dropped, since transformers refuses to save some that it loads, such as a
    # temperature without do_sample. The server gives a checkpoint the base model's settings.
    module.generation_config = transformers.GenerationConfig(
        eos_token_id=module.generation_config.eos_token_id
    )
    return module


def skeleton_of(folder: Path, dtype: torch.dtype | None) -> Any:
    """The model without weights, on the meta device."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    loader: Any = transformers.AutoModelForCausalLM
    with torch.device("meta"):
        module = loader.from_config(
            config, dtype=dtype, attn_implementation=_attention_for(config), trust_remote_code=False
        )
    return module.eval()


def _attention_for(config: Any) -> str | None:
    """In older releases of transformers, only eager attention applies a cap on the attention scores."""
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None
