"""Completing a folder of weights, so that other programs can load it and sample from it as Arbor did.

transformers saves configs and tokenizers in the format of its newest release, which older releases and other
programs misread. The folder therefore gets the base model's own files.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from arbor.protocol.filenames import ADAPTER_CONFIG, CHAT_TEMPLATE_FILE, GENERATION_CONFIG
from arbor.sampling.models.model import Model

Json = dict[str, Any]

_CONFIG, _TOKENIZER_CONFIG = "config.json", "tokenizer_config.json"
_TOKENIZER_FILES = ("*token*", "*.model", "vocab.*", "merges.txt", "tekken.json", "chat_template.*")
_SIDE_FILES = (_CONFIG, GENERATION_CONFIG, "*processor_config.json", *_TOKENIZER_FILES)
# The settings of a generation config that change the distribution from which tokens are sampled.
_SAMPLING = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "repetition_penalty"),
    *("presence_penalty", "frequency_penalty", "no_repeat_ngram_size"),
)
# A `top_k` that means no limit. transformers takes 50 where `top_k` is missing, and SGLang refuses 0.
_EVERY_TOKEN = 1_000_000


def read_settings(file: Path) -> Json:
    """Read one of a model's JSON files. A missing file counts as empty."""
    return dict(json.loads(file.read_bytes())) if file.is_file() else {}


def eos_tokens(config: Json) -> list[int]:
    """A config's `eos_token_id` may be one token, a list or null."""
    ends = config.get("eos_token_id")
    return [ends] if isinstance(ends, int) else list(ends or [])


def side_files_in(folder: Path, patterns: tuple[str, ...] = _SIDE_FILES) -> set[Path]:
    """The files beside a model's weights: its configs, its tokenizer and its chat template."""
    files = {file for pattern in patterns for file in folder.glob(pattern)}
    return {file for file in files if file.is_file() and file.suffix != ".safetensors"}


def make_standalone(folder: Path, model: Model, has_all_parts: bool = False) -> None:
    """Give the model's configs and tokenizer to a folder of its saved weights, or of an adapter on it.

    `has_all_parts` says that the folder also has the weights that are not for text, such as a vision tower.
    """
    files = dict(model.side_files)
    if (folder / ADAPTER_CONFIG).exists():
        del files[_CONFIG]
    else:
        saved = json.loads((folder / _CONFIG).read_bytes())
        files[_CONFIG] = _config(files[_CONFIG], saved, has_all_parts, was_tied=model.size.ties_embeddings)
    generation = json.loads(files.get(GENERATION_CONFIG, b"{}"))
    if set(eos_tokens(generation)) != set(model.chat.end_tokens):
        files[GENERATION_CONFIG] = _generation_config(generation | {"eos_token_id": model.chat.end_tokens})
    if template := model.other_template:
        files[CHAT_TEMPLATE_FILE] = template.encode()
        files.pop("chat_template.json", None)
        if "chat_template" in (settings := json.loads(files.get(_TOKENIZER_CONFIG, b"{}"))):
            files[_TOKENIZER_CONFIG] = _as_json(settings | {"chat_template": template})
    elif isinstance(own := model.chat.tokenizer.chat_template, str):
        # Inference servers look for an adapter's chat template in a file of its own.
        files.setdefault(CHAT_TEMPLATE_FILE, own.encode())
    for file in side_files_in(folder, _TOKENIZER_FILES):
        file.unlink()
    for name, content in files.items():
        (folder / name).write_bytes(content)


def set_sampling(folder: Path, options: Mapping[str, Any]) -> None:
    """Write a run's sampling options into the generation config, unless the run has none, as with SFT."""
    if "temperature" not in options:
        return
    file = folder / GENERATION_CONFIG
    settings = {name: value for name, value in read_settings(file).items() if name not in _SAMPLING}
    settings |= {"do_sample": options["temperature"] > 0, "repetition_penalty": options["repetition_penalty"]}
    if settings["do_sample"]:
        top_k = options["top_k"] if options["top_k"] > 0 else _EVERY_TOKEN
        settings |= {"temperature": float(options["temperature"]), "top_p": options["top_p"], "top_k": top_k}
    file.write_bytes(_generation_config(settings))


def _generation_config(settings: Json) -> bytes:
    """Encode the settings without `_from_model_config`, which makes transformers prefer config.json."""
    return _as_json({name: value for name, value in settings.items() if name != "_from_model_config"})


def _config(original: bytes, saved: Json, has_all_parts: bool, was_tied: bool) -> bytes:
    """The base model's config.json, edited to match the saved weights, e.g. in dtype or tied embeddings."""
    config = json.loads(original)
    if "text_config" in config and "text_config" not in saved and not has_all_parts:
        config = config["text_config"] | {name: saved[name] for name in ("architectures", "model_type")}
        config["tie_word_embeddings"] = saved.get("tie_word_embeddings", False)
    was_untied = was_tied and saved.get("tie_word_embeddings") is False
    for part in filter(None, [config, config.get("text_config")]):
        part.pop("quantization_config", None)
        part |= {name: saved["dtype"] for name in ("dtype", "torch_dtype") if name in part}
        if was_untied:
            part["tie_word_embeddings"] = False
    is_unchanged = config == json.loads(original)
    return original if is_unchanged else _as_json(config)


def _as_json(value: Json) -> bytes:
    return json.dumps(value, indent=2, ensure_ascii=False).encode()
