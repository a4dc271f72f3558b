"""Checking a folder of weights before a worker sees it.

A damaged file kills an SGLang worker, and with unknown tensor names it loads nothing yet reports success.
"""

import hashlib
import json
import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from arbor.errors import InvalidInput
from arbor.protocol.filenames import ADAPTER_CONFIG

Shapes = dict[str, tuple[int, ...]]

# transformers adds and drops these prefixes between a model's files and its modules.
_WRAPPERS = re.compile(r"^((model|transformer|language_model)\.)+")
# What a base model's files may hold beyond the weights of its language model.
_NOT_TRAINED = re.compile(r"lm_head|inv_freq|attn\.(masked_)?bias|mtp|visual|vision|audio|multi_modal")
_ADAPTER_TENSOR = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")


def read_shapes(folder: Path) -> Shapes:
    """Opening a file also checks that it is as long as its header says."""
    shapes = {}
    for file in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(file, "numpy") as tensors:
                for name in tensors.keys():  # noqa: SIM118 (not a dict)
                    shapes[_WRAPPERS.sub("", name)] = tuple(tensors.get_slice(name).get_shape())
        except SafetensorError as error:
            raise InvalidInput(f"{file} is damaged: {error}") from None
    return shapes


def fingerprint(folder: Path) -> str:
    """Tells one model from another: by its weights, and then by what gives those their meaning."""
    files = (folder / name for name in ("config.json", "tokenizer.json", "tokenizer.model"))
    settings = hashlib.blake2b(b"".join(file.read_bytes() for file in files if file.exists()), digest_size=8)
    return f"{_fingerprint_of_weights(folder)}-{settings.hexdigest()}"


def _fingerprint_of_weights(folder: Path) -> str:
    """From a few small pieces of each file."""
    digest = hashlib.blake2b(digest_size=16)
    for file in sorted(folder.glob("*.safetensors")):
        with file.open("rb") as stream:
            for piece in range(64):
                stream.seek(file.stat().st_size * piece // 64)
                digest.update(stream.read(4096))
    return digest.hexdigest()


def check_files_are_plain(folder: Path) -> None:
    """A model's files can point loaders at pickles, at other folders, and at kernels on the hub."""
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
    if missing := [name for name in base if name not in shapes and not _NOT_TRAINED.search(name)]:
        raise InvalidInput(f"{folder} lacks the tensor {missing[0]}")


def check_adapter(folder: Path, base: Shapes) -> int:
    """Returns the adapter's rank."""
    config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
    for variant in ("use_dora", "use_rslora", "alpha_pattern", "rank_pattern"):
        if config.get(variant):
            raise InvalidInput(f"{folder}: adapters with {variant} are not supported")
    rank, shapes = int(config["r"]), read_shapes(folder)
    if not shapes:
        raise InvalidInput(f"{folder} has no adapter weights in a safetensors file")
    for name in shapes:
        if not (match := _ADAPTER_TENSOR.fullmatch(name)):
            raise InvalidInput(f"{folder}: {name} is not a LoRA matrix of a linear layer")
        layer = _WRAPPERS.sub("", match[1])
        # A head that is tied to the embeddings has no tensor of its own.
        weight = base.get(f"{layer}.weight") or (
            base.get("embed_tokens.weight") if layer == "lm_head" else None
        )
        down, up = (shapes.get(f"base_model.model.{match[1]}.lora_{half}.weight") for half in "AB")
        if not weight or (down, up) not in [((rank, i), (o, rank)) for o, i in (weight, weight[::-1])]:
            raise InvalidInput(f"{folder}: {name} does not fit a layer of the model at rank {rank}")
    return rank
