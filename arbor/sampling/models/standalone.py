"""What a folder of weights needs so that other programs prompt it, and stop it, as Arbor does."""

import json
from pathlib import Path

from arbor.protocol.filenames import ADAPTER_CONFIG, CHAT_TEMPLATE_FILE, GENERATION_CONFIG
from arbor.sampling.models.model import Model

_CONFIG = "config.json"
# transformers' `save_pretrained` of a model and its tokenizer leaves these out, or rewrites them.
_SIDE_FILES = (_CONFIG, GENERATION_CONFIG, "*processor_config.json", "tokenizer.model")
# How a hybrid model's config orders its layers. transformers writes the lists in words of its own and
# drops the rest, and SGLang then cannot build the model.
_LAYER_LISTS = ("layers_block_type", "mtp_layers_block_type")
_LAYER_RULES = ("full_attention_interval", "hybrid_override_pattern", "mtp_hybrid_override_pattern")


def read_side_files(folder: Path) -> dict[str, bytes]:
    return {file.name: file.read_bytes() for pattern in _SIDE_FILES for file in folder.glob(pattern)}


def make_standalone(folder: Path, model: Model) -> None:
    """`folder` has the weights and the tokenizer of `model`, or of an adapter on it."""
    generation = json.loads(model.side_files.get(GENERATION_CONFIG, b"{}"))
    # With this flag, transformers would take the end tokens from config.json instead.
    generation.pop("_from_model_config", None)
    generation["eos_token_id"] = model.chat.end_tokens
    files = {}
    if not (folder / ADAPTER_CONFIG).exists():
        files = model.side_files | {_CONFIG: _with_layer_order(folder / _CONFIG, model.side_files[_CONFIG])}
    for name, content in (files | {GENERATION_CONFIG: json.dumps(generation, indent=2).encode()}).items():
        (folder / name).write_bytes(content)
    if model.other_template:
        (folder / CHAT_TEMPLATE_FILE).write_text(model.other_template, "utf-8")


def _with_layer_order(config: Path, original: bytes) -> bytes:
    """The saved config, with the order of its layers written as the original has it."""
    saved, base = json.loads(content := config.read_bytes()), json.loads(original)
    if "text_config" not in saved:
        base = base.get("text_config", base)
    if not base.keys() & {*_LAYER_LISTS, *_LAYER_RULES}:
        return content
    order = {key: base[key] for key in (*_LAYER_LISTS, *_LAYER_RULES, "num_hidden_layers") if key in base}
    rest = {key: value for key, value in saved.items() if key not in _LAYER_LISTS}
    return json.dumps(rest | order, indent=2).encode()
