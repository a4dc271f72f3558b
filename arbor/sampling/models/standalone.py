"""What a folder of weights needs so that other programs prompt it, and stop it, as Arbor does."""

import json
from pathlib import Path

from arbor.protocol.filenames import ADAPTER_CONFIG, CHAT_TEMPLATE_FILE, GENERATION_CONFIG
from arbor.sampling.models.model import Model

# transformers' `save_pretrained` of a model and its tokenizer leaves these out.
_SIDE_FILES = (GENERATION_CONFIG, "*processor_config.json", "tokenizer.model")


def read_side_files(folder: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for pattern in _SIDE_FILES for file in folder.glob(pattern)}


def make_standalone(folder: Path, model: Model) -> None:
    """`folder` has the weights and the tokenizer of `model`, or of an adapter on it."""
    generation = json.loads(model.side_files.get(GENERATION_CONFIG, b"{}"))
    # With this flag, transformers would take the end tokens from config.json instead.
    generation.pop("_from_model_config", None)
    generation["eos_token_id"] = model.chat.end_tokens
    files = {} if (folder / ADAPTER_CONFIG).exists() else model.side_files
    for name, content in (files | {GENERATION_CONFIG: json.dumps(generation, indent=2).encode()}).items():
        (folder / name).write_bytes(content)
    if model.other_template:
        (folder / CHAT_TEMPLATE_FILE).write_text(model.other_template, "utf-8")
