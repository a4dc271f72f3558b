"""Merges a LoRA adapter into a model. Its arguments are `DTYPE QUANTIZATION MODEL ADAPTER BASE DESTINATION`.

BASE is the model that training began from. QUANTIZATION, BASE and ADAPTER may be empty strings.
"""

import json
import re
import sys
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from arbor.modeling.adapters import Adapter, read_adapter
from arbor.modeling.model import DTYPES
from arbor.modeling.network import Network
from arbor.modeling.nf4 import dequantise
from arbor.modeling.reading import CPU, read_module
from arbor.protocol.adapter_files import bare_name

_METADATA = {"format": "pt"}


def _forget_wrapper(module: nn.Module) -> None:
    """Save a multimodal model's text part without the `language_model` prefix in its tensors' names.

    Without the base model the export has no vision tower, and SGLang would not find such names.
    """
    if conversions := vars(module).get("_weight_conversions"):
        conversions[:] = [
            each for each in conversions if getattr(each, "prefix_to_remove", None) != "language_model"
        ]


def main(
    dtype: str, quantization: str, folder: str, adapter_folder: str, base: str, destination: str
) -> None:
    # An adapter is merged into the weights that it was trained on, which in 4 bits are the rounded ones.
    module = read_module(Path(folder), torch.float32, "nf4" if quantization else None).requires_grad_(False)
    dequantise(module)
    model = Network(module, torch.float32, CPU)
    adapter = read_adapter(Path(adapter_folder), model.linear_layers) if adapter_folder else Adapter()
    for layer, (down, up) in adapter.matrices.items():
        layer.merge(adapter.scale * up @ down)
        if layer is model.head:
            model.module.config.tie_word_embeddings = model.config.tie_word_embeddings = False
    if not base and model.module.config is model.config:
        _forget_wrapper(model.module)
    model.module.to(DTYPES[dtype]).save_pretrained(destination)
    if base:
        _lay_out_like(Path(base), Path(destination))


def _lay_out_like(base: Path, folder: Path) -> None:
    """Give an export the base model's tensor names, and add parts it lacks, such as a vision tower."""
    in_base = _files_by_tensor(base)
    names = {bare_name(name): name for name in in_base}
    misnamed = {
        file for name, file in _files_by_tensor(folder).items() if names.get(bare_name(name), name) != name
    }
    for file in misnamed:
        renamed = {names.get(bare_name(name), name): tensor for name, tensor in load_file(file).items()}
        new = file.with_suffix(".new")
        save_file(renamed, new, _METADATA)
        new.replace(file)
    # The base model's lm_head is never copied, since an export that lacks one ties it to its embeddings.
    present = {"lm_head", *map(_top_level_part, _files_by_tensor(folder))}
    if missing := {name: file for name, file in in_base.items() if _top_level_part(name) not in present}:
        single = folder / "model.safetensors"
        if single.exists():  # If model.safetensors exists, loaders ignore the other files.
            single.rename(folder / "model-text.safetensors")
        tensors = {name: _read_tensor(file, name) for name, file in missing.items()}
        save_file(tensors, folder / "model-other-parts.safetensors", _METADATA)
    files = _files_by_tensor(folder)
    if len(set(files.values())) > 1:
        size = sum(file.stat().st_size for file in set(files.values()))
        index = {
            "metadata": {"total_size": size},
            "weight_map": {name: file.name for name, file in files.items()},
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _top_level_part(name: str) -> str:
    """The first part of a tensor's name, with the layer number if any, such as `visual` or `layers.61`."""
    return str(re.findall(r"^\w+(?:\.\d+)?", bare_name(name))[0])


def _files_by_tensor(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for file in sorted(folder.glob("*.safetensors")):
        with safe_open(file, "pt") as tensors:
            found |= dict.fromkeys(tensors.keys(), file)
    return found


def _read_tensor(file: Path, name: str) -> torch.Tensor:
    with safe_open(file, "pt") as tensors:
        tensor: torch.Tensor = tensors.get_tensor(name)
        return tensor


if __name__ == "__main__":
    main(*sys.argv[1:])
