"""The shapes of published models, for planning and for building random models without a download."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
import transformers

from arbor.modeling.tensors import empty_cache
from tests import tiny


def _shape(hidden: int, intermediate: int, layers: int, heads: int, key_heads: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
    }


def _qwen3(*shape: int, tied: bool = False, **more: Any) -> dict[str, Any]:
    common = {"head_dim": 128, "vocab_size": 151936, "max_position_embeddings": 40960}
    return _shape(*shape) | common | {"tie_word_embeddings": tied} | more


def _qwen3_5(*shape: int, value_heads: int, tied: bool = False, **more: Any) -> dict[str, Any]:
    text = _shape(*shape) | {"linear_num_value_heads": value_heads, "max_position_embeddings": 262144} | more
    text |= {"tie_word_embeddings": tied}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e7, "mrope_section": [11, 11, 10]}
    vision = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": shape[0]}
    return {"text_config": text, "vision_config": vision, "tie_word_embeddings": tied}


_LLAMA3 = {"vocab_size": 128256, "max_position_embeddings": 131072}
_SMOL = {"vocab_size": 49152, "max_position_embeddings": 8192, "tie_word_embeddings": True}
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
_SIGLIP |= {"image_size": 896, "patch_size": 14, "vision_use_head": False}
_LFM2 = {"full_attn_idxs": [2, 5, 8, 10, 12, 14], "conv_dim": 2048, "block_ff_dim": 12288}
_LATENT = {"q_lora_rank": None, "n_routed_experts": 64, "n_shared_experts": 2, "moe_intermediate_size": 1408}
_LATENT |= {"num_experts_per_tok": 6, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_LATENT |= {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}

# The class in `architectures`, and where its config differs from transformers' defaults.
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3-0.6B": ("Qwen3ForCausalLM", _qwen3(1024, 3072, 28, 16, 8, tied=True)),
    "Qwen3-1.7B": ("Qwen3ForCausalLM", _qwen3(2048, 6144, 28, 16, 8, tied=True)),
    "SmolLM2-1.7B": ("LlamaForCausalLM", _shape(2048, 8192, 24, 32, 32) | _SMOL),
    "Qwen3-4B": ("Qwen3ForCausalLM", _qwen3(2560, 9728, 36, 32, 8, tied=True)),
    "Qwen3-8B": ("Qwen3ForCausalLM", _qwen3(4096, 12288, 36, 32, 8)),
    "Qwen3-14B": ("Qwen3ForCausalLM", _qwen3(5120, 17408, 40, 40, 8)),
    "Qwen3-32B": ("Qwen3ForCausalLM", _qwen3(5120, 25600, 64, 64, 8)),
    "Llama-3.3-70B": ("LlamaForCausalLM", _shape(8192, 28672, 80, 64, 8) | _LLAMA3),
    "Phi-4": ("Phi3ForCausalLM", _shape(5120, 17920, 40, 40, 10) | {"vocab_size": 100352}),
    "Gemma-3-4B": (
        "Gemma3ForConditionalGeneration",
        {"text_config": _shape(2560, 10240, 34, 8, 4) | {"sliding_window": 1024}, "vision_config": _SIGLIP},
    ),
    "Qwen1.5-MoE-A2.7B": ("Qwen2MoeForCausalLM", {}),
    "Moonlight-16B-A3B": (
        "DeepseekV3ForCausalLM",
        _shape(2048, 11264, 27, 16, 16) | _LATENT | {"vocab_size": 163840, "max_position_embeddings": 8192},
    ),
    "gpt-oss-20b": ("GptOssForCausalLM", {"num_hidden_layers": 24, "num_local_experts": 32}),
    "Qwen3-30B-A3B": ("Qwen3MoeForCausalLM", _qwen3(2048, 6144, 48, 32, 4)),
    "LFM2-1.2B": ("Lfm2ForCausalLM", _shape(2048, 12288, 16, 32, 8) | _LFM2),
    "Qwen3.5-0.8B": (
        "Qwen3_5ForConditionalGeneration",
        _qwen3_5(1024, 3584, 24, 8, 2, value_heads=16, tied=True),
    ),
    "Qwen3.5-9B": ("Qwen3_5ForConditionalGeneration", _qwen3_5(4096, 12288, 32, 16, 4, value_heads=32)),
    "Qwen3.5-35B-A3B": ("Qwen3_5MoeForConditionalGeneration", _qwen3_5(2048, 512, 40, 16, 2, value_heads=32)),
    "Nemotron-H-8B": (
        "NemotronHForCausalLM",
        {"hybrid_override_pattern": "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"},
    ),
}


# What published files have and SGLang reads, but transformers drops or has no default for.
_FOR_SGLANG = {
    "qwen3_5_text": {"full_attention_interval": 4},
    "qwen3_5_moe_text": {"full_attention_interval": 4},
    "gemma2": {"hidden_act": "gelu_pytorch_tanh"},
}
# SGLang needs these of a model with a vision tower, though it is sent no image.
_PROCESSOR = {"processor_class": "Qwen3VLProcessor", "patch_size": 16, "merge_size": 2}
_PROCESSOR_FILES = {
    "preprocessor_config.json": _PROCESSOR | {"image_processor_type": "Qwen2VLImageProcessor"},
    "video_preprocessor_config.json": _PROCESSOR | {"video_processor_type": "Qwen3VLVideoProcessor"},
}
# The fewest numbers in a large matrix, and how far each such matrix begins after the last. The shift is a
# prime, so that no two matrices have the same rows.
_LARGE, _SHIFT = 2**18, 100_003


def config_of(name: str, **changes: Any) -> Any:
    """Of a model in `SHAPES`, or of an architecture."""
    architecture, settings = SHAPES.get(name) or (name, dict(SHAPES.values()).get(name, {}))
    kind = getattr(transformers, architecture).config_class
    config = kind(**copy.deepcopy(settings) | changes, architectures=[architecture], dtype="bfloat16")
    (text := config.get_text_config()).update(_FOR_SGLANG.get(text.model_type, {}))
    return config


def write_config(name: str, parent: Path) -> Path:
    """A folder with nothing but the model's config.json."""
    settings = config_of(name).to_diff_dict()
    if (
        settings["model_type"] == "nemotron_h"
    ):  # Its file has a pattern, which transformers turns into a list.
        del settings["layers_block_type"]
        settings |= SHAPES["Nemotron-H-8B"][1]
    (parent / name).mkdir(parents=True, exist_ok=True)
    (parent / name / "config.json").write_text(json.dumps(settings))
    return parent / name


def write_random_model(name: str, folder: Path, device: str, **changes: Any) -> Path:
    """With the tests' small tokenizer. The model need fit neither the device nor main memory."""
    config = config_of(name, **changes)
    tokens = {key: tiny.SHAPE[key] for key in ("pad_token_id", "bos_token_id", "eos_token_id")}
    config.get_text_config().update(tokens)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])._from_config(config)
    _draw_weights(model.to_empty(device="cpu"), device)
    model.save_pretrained(folder, max_shard_size="2GB")
    tiny.make_tokenizer().save_pretrained(folder)
    for file, settings in _PROCESSOR_FILES.items() if hasattr(config, "vision_config") else ():
        (folder / file).write_text(json.dumps(settings))
    return folder


def _draw_weights(model: Any, device: str) -> None:
    """The large matrices are overlapping stretches of one series of numbers, which a GPU draws far sooner."""
    large = [each for each in model.parameters() if each.numel() >= _LARGE]
    length = max((each.numel() for each in large), default=0) + _SHIFT * len(large)
    deviation = model.config.get_text_config().initializer_range
    series = torch.empty(length, dtype=torch.bfloat16, device=device).normal_(std=deviation).cpu()
    empty_cache(torch.device(device))
    for number, matrix in enumerate(large):
        # transformers takes views of one tensor for tied weights, and does not see through NumPy's.
        stretch = series.view(torch.int16).numpy()[number * _SHIFT :][: matrix.numel()]
        matrix.data = torch.from_numpy(stretch).view(torch.bfloat16).view(matrix.shape)
        matrix._is_hf_initialized = True
    model.init_weights()
