"""The layers that SGLang can adapt, and rewriting an adapter into the narrow form that it reads correctly.

SGLang ignores `use_rslora`, takes no pattern in `target_modules`, reads every safetensors file in the folder,
and mistakes a vision tower's layers for the language model's layers. It also fuses some layers, such as
q, k and v, and needs matrices for either all or none of the layers that it fuses.
"""

import json
import math
import struct
from pathlib import Path
from typing import Any

import safetensors

from arbor.protocol.adapter_files import bare_name, matrix_names, scale_of
from arbor.protocol.adapter_targets import tail
from arbor.protocol.filenames import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from arbor.sampling.models.size import HEAD, ModelSize
from arbor.store.adapters import SavedAdapter
from arbor.store.weights import Shapes

# The model families on which the tests show that SGLang serves adapters. It starts with many other families
# too, but then crashes on an adapter or ignores some of the adapter's matrices.
_FAMILIES = """
    Afmoe Apertus Arcee Cohere Cohere2 Cohere2Moe DeepseekV3 Ernie4_5_Moe FalconH1 Gemma Gemma2
    Gemma3 Glm4 Glm4Moe GptOss Granite GraniteMoe GraniteMoeSWA GraniteMoeShared GraniteSWA Lfm2
    Llama Llama4 Ministral3 Mistral Mixtral NemotronH Olmo Olmo2 Olmoe Phi Phi3 Qwen2 Qwen2Moe Qwen3
    Qwen3Moe StableLm Starcoder2
"""
ARCHITECTURES = [f"{family}ForCausalLM" for family in _FAMILIES.split()]
ARCHITECTURES += [f"{family}ForConditionalGeneration" for family in ("Gemma3", "Qwen3_5", "Qwen3_5Moe")]
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q_a_proj", "kv_a_proj_with_mqa"))
_UNFUSED = {"qkv_proj", "o_proj", "gate_up_proj", "down_proj", "q_b_proj", "kv_b_proj"}
# In these families SGLang computes logits from the embeddings, so there is no output head to adapt.
_HEADLESS = ("Gemma", "Cohere")

# A tensor as `safetensors.deserialize` returns it, with the keys `dtype`, `shape` and `data`.
_Tensor = dict[str, Any]


def served_layers(size: ModelSize) -> frozenset[str]:
    """The layers on which SGLang can serve an adapter. With any other layer it refuses or crashes."""
    if size.architecture not in ARCHITECTURES:
        return frozenset()
    served = _UNFUSED | (set() if size.architecture.startswith(_HEADLESS) else {HEAD})
    for fused in _FUSED:
        for name in fused:
            parents = {layer.removesuffix(name) for layer in size.linear_layers if tail(layer) == name}
            if all(parent + partner in size.linear_layers for parent in parents for partner in fused):
                served.add(name)
    return size.layer_names & served


def readable_folder(adapter: SavedAdapter, base: Shapes, scratch: Path) -> Path:
    """The adapter's own folder if SGLang reads it correctly, or else an equivalent copy at `scratch`."""
    missing = _missing_partners(adapter, base)
    targets = adapter.config.get("target_modules")
    if (
        not (missing or adapter.config.get("use_rslora"))
        and {"peft_type", "r", "lora_alpha"} <= adapter.config.keys()
        and isinstance(targets, list)
        and sorted(targets) == adapter.target_modules
        and len(adapter.shapes) == 2 * len(adapter.layers)
        and len(list(adapter.folder.glob("*.safetensors"))) == 1
        and not (adapter.folder / "added_tokens.json").exists()
    ):
        return adapter.folder
    saved = dict(safetensors.deserialize((adapter.folder / ADAPTER_WEIGHTS).read_bytes()))
    tensors = {name: saved[name] for layer in adapter.layers for name in matrix_names(layer)}
    rank = adapter.rank
    like = next(iter(tensors.values()))
    for layer, (outputs, inputs) in missing.items():
        down, up = matrix_names(layer)
        tensors |= {down: _zeros((rank, inputs), like), up: _zeros((outputs, rank), like)}
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": scale_of(adapter.config) * rank}
    scratch.mkdir()
    (scratch / ADAPTER_CONFIG).write_text(json.dumps(config | {"target_modules": adapter.target_modules}))
    _write(tensors, scratch / ADAPTER_WEIGHTS)
    return scratch


def _missing_partners(adapter: SavedAdapter, base: Shapes) -> Shapes:
    """The shapes of the layers that the adapter omits, but that SGLang fuses with layers that it has."""
    partners = {
        f"{parent}.{partner}"
        for parent, _, name in (layer.rpartition(".") for layer in adapter.layers)
        for fused in _FUSED
        if name in fused
        for partner in fused
    }
    shapes = {layer: base.get(f"{bare_name(layer)}.weight") for layer in partners - set(adapter.layers)}
    return {layer: shape for layer, shape in shapes.items() if shape}


def _zeros(shape: tuple[int, int], like: _Tensor) -> _Tensor:
    width = len(like["data"]) // math.prod(like["shape"])
    return {"dtype": like["dtype"], "shape": shape, "data": bytes(width * math.prod(shape))}


def _write(tensors: dict[str, _Tensor], file: Path) -> None:
    """Write a safetensors file by hand: the library's numpy writer lacks bf16, and torch is not loaded."""
    header, end = {}, 0
    for name, tensor in tensors.items():
        start, end = end, end + len(tensor["data"])
        header[name] = {"dtype": tensor["dtype"], "shape": tensor["shape"], "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.writelines([struct.pack("<Q", len(text)), text, *(each["data"] for each in tensors.values())])
