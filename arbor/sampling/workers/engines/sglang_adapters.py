"""The layers that SGLang can adapt, and rewriting an adapter into the narrow form that it reads correctly.

SGLang ignores `use_rslora`, takes no pattern in `target_modules`, reads every safetensors file in the folder,
and mistakes a vision tower's layers for the language model's layers. It also fuses some layers, such as
q, k and v, and needs matrices for either all or none of the layers that it fuses. It reads experts'
matrices with an axis for the experts, which PEFT's files lack.
"""

import json
import math
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from arbor.protocol.adapter_files import (
    EXPERTS,
    bare_name,
    is_stack,
    matrix_names,
    module_of,
    scale_of,
    stack_names,
)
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
# The families on which the tests show that SGLang applies an adapter on the experts as PEFT does.
_MIXTURES = "DeepseekV3 Glm4Moe GraniteMoe GraniteMoeSWA GraniteMoeShared Mixtral Olmoe Qwen2Moe Qwen3Moe"
WITH_EXPERTS = [f"{family}ForCausalLM" for family in _MIXTURES.split()] + [
    "Qwen3_5MoeForConditionalGeneration"
]
# SGLang adapts a mixture's experts if its targets have both of these layers.
_OF_EXPERTS = ("gate_up_proj", "down_proj")
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q_a_proj", "kv_a_proj_with_mqa"))
_UNFUSED = {"qkv_proj", "o_proj", "gate_up_proj", "down_proj", "q_b_proj", "kv_b_proj"}
# In these families SGLang computes logits from the embeddings, so there is no output head to adapt.
_HEADLESS = ("Gemma", "Cohere")
_HEADER_LENGTH = struct.Struct("<Q")


class _Tensor(NamedTuple):
    # The name that safetensors has for the type.
    dtype: str
    # The bits of each number as an unsigned integer, which is enough to move them.
    numbers: np.ndarray


def served_layers(size: ModelSize) -> frozenset[str]:
    """The layers on which SGLang can serve an adapter. With any other layer it refuses or crashes."""
    if size.architecture not in ARCHITECTURES:
        return frozenset()
    served = _UNFUSED | (set() if size.architecture.startswith(_HEADLESS) else {HEAD})
    if size.architecture in WITH_EXPERTS:
        served.add(EXPERTS)
    for fused in _FUSED:
        for name in fused:
            parents = {layer.removesuffix(name) for layer in size.linear_layers if tail(layer) == name}
            if all(parent + partner in size.linear_layers for parent in parents for partner in fused):
                served.add(name)
    return size.layer_names & served


def target_modules(layers: Iterable[str]) -> list[str]:
    """SGLang's names for the layers of these short names."""
    return sorted({name for layer in layers for name in (_OF_EXPERTS if layer == EXPERTS else [layer])})


def readable_folder(adapter: SavedAdapter, base: Shapes, scratch: Path) -> Path:
    """The adapter's own folder if SGLang reads it correctly, or else an equivalent copy at `scratch`."""
    missing = _missing_partners(adapter, base)
    experts = sorted({module_of(layer) for layer in adapter.layers if is_stack(layer)})
    targets = adapter.config.get("target_modules")
    if (
        not (missing or experts or adapter.config.get("use_rslora"))
        and {"peft_type", "r", "lora_alpha"} <= adapter.config.keys()
        and isinstance(targets, list)
        and sorted(targets) == adapter.target_modules
        and len(adapter.shapes) == 2 * len(adapter.layers)
        and len(list(adapter.folder.glob("*.safetensors"))) == 1
        and not (adapter.folder / "added_tokens.json").exists()
    ):
        return adapter.folder
    saved = _read(adapter.folder / ADAPTER_WEIGHTS)
    tensors = {name: saved[name] for layer in adapter.layers for name in matrix_names(layer)}
    rank = adapter.rank
    like = next(iter(tensors.values()))
    for layer, (outputs, inputs) in missing.items():
        down, up = matrix_names(layer)
        tensors |= {down: _zeros((rank, inputs), like), up: _zeros((outputs, rank), like)}
    for layer in experts:
        tensors |= _by_expert(tensors, layer, rank)
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": scale_of(adapter.config) * rank}
    config["target_modules"] = target_modules(adapter.target_modules)
    scratch.mkdir()
    (scratch / ADAPTER_CONFIG).write_text(json.dumps(config))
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


def _by_expert(tensors: dict[str, _Tensor], experts: str, rank: int) -> dict[str, _Tensor]:
    """Remove a layer's joined matrices from `tensors`, and return them with an axis for the experts."""
    stacks: dict[str, _Tensor] = {}
    for layer, projection in zip(stack_names(experts), _OF_EXPERTS, strict=True):
        down, up = map(tensors.pop, matrix_names(layer))
        downs = down.numbers.reshape(-1, rank, down.numbers.shape[1])
        ups = up.numbers.reshape(-1, rank, len(downs)).transpose(2, 0, 1)
        both = _Tensor(down.dtype, downs), _Tensor(up.dtype, ups)
        stacks.update(zip(matrix_names(f"{experts}.{projection}"), both, strict=True))
    return stacks


def _zeros(shape: tuple[int, int], like: _Tensor) -> _Tensor:
    return _Tensor(like.dtype, np.zeros(shape, like.numbers.dtype))


def _read(file: Path) -> dict[str, _Tensor]:
    """Map a safetensors file by hand: the library's numpy functions lack bf16, and torch is not loaded."""
    content = np.memmap(file, mode="r")
    (length,) = _HEADER_LENGTH.unpack_from(content.data)
    header, data = np.split(content[_HEADER_LENGTH.size :], [length])
    tensors = {}
    for name, entry in json.loads(header.tobytes()).items():
        if name != "__metadata__":
            raw = data[slice(*entry["data_offsets"])]
            numbers = raw.view(f"u{len(raw) // math.prod(entry['shape'])}").reshape(entry["shape"])
            tensors[name] = _Tensor(entry["dtype"], numbers)
    return tensors


def _write(tensors: dict[str, _Tensor], file: Path) -> None:
    """Write a safetensors file, copying one tensor at a time, since an adapter on experts takes gigabytes."""
    header, end = {}, 0
    for name, (dtype, numbers) in tensors.items():
        start, end = end, end + numbers.nbytes
        header[name] = {"dtype": dtype, "shape": numbers.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with file.open("wb") as stream:
        stream.write(_HEADER_LENGTH.pack(len(text)) + text)
        stream.writelines(np.ascontiguousarray(each.numbers).data for each in tensors.values())
