"""Checking a folder of weights before a worker sees it.

A damaged file kills an SGLang worker. Given unknown tensor names, SGLang loads nothing yet reports success.
"""

import json
import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from arbor.errors import InvalidInput
from arbor.protocol.adapter_files import NOT_FOR_TEXT, bare_name
from arbor.protocol.filenames import PART_FOLDER

Shapes = dict[str, tuple[int, ...]]

# Tensors that a base model's files may have but trained weights lack: buffers, and parts not used for text.
_NOT_TRAINED = re.compile(rf"inv_freq|attn\.(masked_)?bias|{NOT_FOR_TEXT.pattern}")


def read_shapes(folder: Path) -> Shapes:
    """The shapes of a model's tensors, as they are once unpacked if bitsandbytes has packed them."""
    shapes, unpacked = Shapes(), Shapes()
    for file in sorted(folder.glob("*.safetensors")):
        for name, shape in shapes_in(file).items():
            weight, is_state, _ = name.partition(".quant_state.")
            if is_state:
                with safe_open(file, "numpy") as tensors:
                    unpacked[weight] = tuple(json.loads(tensors.get_tensor(name).tobytes())["shape"])
            elif ".weight." not in name:
                shapes[name] = shape
    return {bare_name(name): shape for name, shape in (shapes | unpacked).items()}


def shapes_in(file: Path) -> Shapes:
    """The shape of each tensor in a safetensors file. Raises if the file is damaged or cut short."""
    try:
        with safe_open(file, "numpy") as tensors:
            names = tensors.keys()
            return {name: tuple(tensors.get_slice(name).get_shape()) for name in names}
    except SafetensorError as error:
        raise InvalidInput(f"{file} is damaged: {error}") from None


def join_parts(folder: Path) -> None:
    """Merge the subfolders that sharded trainer ranks have written, if any, into one model with an index."""
    files: dict[str, str] = {}
    for part in sorted(folder.glob(f"{PART_FOLDER}*")):
        for file in list(part.iterdir()):
            if file.suffix == ".safetensors":
                name = f"{part.name}-{file.name}"
                files |= dict.fromkeys(shapes_in(file), name)
                file.rename(folder / name)
            else:
                file.replace(folder / file.name)
        part.rmdir()
    if files:
        index = {"metadata": {}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def check_files_are_plain(folder: Path) -> None:
    """Refuse a model whose files point a loader at pickles, at other folders, or at code on the hub."""
    config = json.loads((folder / "config.json").read_bytes())
    files = [config.get("transformers_weights") or "model.safetensors"]
    for index in folder.glob("*.safetensors.index.json"):
        files += json.loads(index.read_bytes())["weight_map"].values()
    for file in files:
        if not re.fullmatch(r"[^/]+\.safetensors(\.index\.json)?", file):
            raise InvalidInput(f"{folder} takes weights from {file}, which is not a safetensors file in it")
    if re.search(r'_implementation\w*": (\{[^}]*|"[^"]*)/', json.dumps(config)):
        raise InvalidInput(f"{folder} asks for a kernel from the hub, and Arbor runs no code of a model's")


def check_full_weights(folder: Path, base: Shapes) -> None:
    shapes = read_shapes(folder)
    for name, shape in shapes.items():
        if base.get(name) != shape:
            raise InvalidInput(f"{folder}: the model has no tensor {name} of shape {shape}")
    missing = [name for name in base if name not in shapes and not _NOT_TRAINED.search(name)]
    # With tied embeddings the head may be missing, even though the base model's files have a copy of it.
    if json.loads((folder / "config.json").read_bytes()).get("tie_word_embeddings", True):
        missing = [name for name in missing if "lm_head" not in name]
    if missing:
        raise InvalidInput(f"{folder} lacks the tensor {missing[0]}")
