"""Finding a model by its hub name or folder, and reading what the server needs of it."""

import asyncio
import json
import logging
import os
import shutil
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers.models import BPE

from arbor.chat.chat import Chat
from arbor.errors import ArborError, InvalidInput, ModelNotFound, StorageFull, as_arbor_error
from arbor.protocol.filenames import ADAPTER_CONFIG, CHAT_TEMPLATE_FILE, GENERATION_CONFIG
from arbor.sampling.models.model import MODEL_FILE_SUFFIXES, Folder, Model, Weights
from arbor.sampling.models.size import quant_method, size_of
from arbor.sampling.models.standalone import eos_tokens, read_settings, side_files_in
from arbor.sampling.models.without_torch import import_transformers
from arbor.store.adapters import check_adapter
from arbor.store.fingerprints import fingerprint
from arbor.store.folders import base_model_of
from arbor.store.manifests import Manifest, read_manifest
from arbor.store.weights import check_files_are_plain, read_shapes

log = logging.getLogger(__name__)

_MODEL_FILES = [f"*{suffix}" for suffix in MODEL_FILE_SUFFIXES]
# BPE keeps a cache of words for each thread. At its own size, the server's threads could fill gigabytes.
_CACHED_WORDS = 2048
_MAX_REMEMBERED = 32
_MAX_TOKENIZER_COPIES = 4
_ANY_CONTEXT_LENGTH = 2**20


# A model's name on the hub, and its revision if one is asked for.
_HubKey = tuple[str, str | None]

_chat_with = lru_cache(_MAX_REMEMBERED)(Chat.with_template)


@dataclass(frozen=True)
class _TokenizerCopy:
    """The cache key of a run's copy of a tokenizer. Copies of one original are equal, so it loads once."""

    original: str | Path
    template: str | None
    folder: Path = field(compare=False)


@lru_cache(_MAX_TOKENIZER_COPIES)
def _read_chat(copy: _TokenizerCopy) -> Chat:
    tokenizer = _read_tokenizer(copy.folder)
    tokenizer.chat_template = copy.template or tokenizer.chat_template
    config = read_settings(copy.folder / "config.json")
    return Chat(tokenizer, _ANY_CONTEXT_LENGTH, _end_tokens(copy.folder, config))


def copy_tokenizer(model: Path, destination: Path) -> None:
    """Copy a model's tokenizer, along with the configs that name the tokenizer's class and the end tokens."""
    for file in side_files_in(model):
        shutil.copyfile(file, destination / file.name)


def local_folder(name: str) -> Path | None:
    path = os.path.expanduser(name)  # noqa: PTH111 (pathlib raises for an unknown user)
    return Path(path).resolve() if os.path.isdir(path) else None  # noqa: PTH112 (pathlib raises for a long name)


@contextmanager
def reading_model(name: str) -> Iterator[None]:
    """Report any failure to read a model as the user's error, since a model's files can come from anyone."""
    try:
        yield
    except ArborError:
        raise
    except Exception as error:
        raise InvalidInput(f"the model {name} cannot be loaded: {error}") from None


class ModelLoader:
    def __init__(self) -> None:
        # The weights read so far, keyed by their folder and by a model's name or an adapter's base model.
        self._known: OrderedDict[tuple[Folder, str | Model], Weights] = OrderedDict()
        self._snapshots: dict[_HubKey, Folder] = {}
        # Models are read one at a time, because importing transformers from two threads at once fails.
        self._reading = asyncio.Lock()
        self._downloading: dict[_HubKey, asyncio.Task[Path]] = {}

    async def find(
        self, name: str, require_access: Callable[[str], None], revision: str | None = None
    ) -> Weights:
        """Find the model or adapter in a folder or on the hub, downloading it if necessary.

        `require_access` raises for a name that must not be read, and also checks an adapter's base model.
        With `revision`, a model that has other weights is refused.
        """
        require_access(name)
        path = local_folder(name)
        folder = Folder.at(path) if path else await self._snapshot(name, revision)
        with reading_model(str(path or name)):
            weights = await self._read(str(path or name), folder, require_access)
        if revision:
            weights.model.require_revision(revision)
        return weights

    async def with_template(self, model: Model, template: str | None) -> Model:
        if template in (None, model.chat.tokenizer.chat_template):
            return model
        async with self._reading:
            chat = await asyncio.to_thread(_chat_with, model.chat, template)
        return replace(model, chat=chat, other_template=template)

    async def chat_in(self, folder: Path, revision: str | None, template: str | None) -> Chat:
        """Load the tokenizer and chat template from a folder without weights, cached by model revision."""
        async with self._reading:
            return await asyncio.to_thread(_read_chat, _TokenizerCopy(revision or folder, template, folder))

    def known_models(self) -> dict[str, Model]:
        return {weights.model.name: weights.model for weights in self._known.values()}

    async def _snapshot(self, name: str, revision: str | None) -> Folder:
        folder = self._snapshots.get((name, revision))
        if not (folder and folder.is_current):
            folder = Folder.at(await self._download((name, revision)))
            # Also cache the download under its commit (the folder's name), as runs ask for that revision.
            self._snapshots[name, revision] = self._snapshots[name, folder.path.name] = folder
        return folder

    async def _download(self, key: _HubKey) -> Path:
        if key not in self._downloading:
            self._downloading[key] = asyncio.create_task(asyncio.to_thread(download, *key))
            self._downloading[key].add_done_callback(lambda _: self._downloading.pop(key))
        return await asyncio.shield(self._downloading[key])

    async def _read(self, name: str, folder: Folder, require_access: Callable[[str], None]) -> Weights:
        manifest, settings = _description_of(folder)
        step, config = manifest.step if manifest else 0, folder.path / ADAPTER_CONFIG
        if settings is None:
            return await self._cached((folder, name), lambda: Weights(_read_model(name, folder), step=step))
        if not settings.get("base_model_name_or_path"):
            raise InvalidInput(f"{config} must name its model in base_model_name_or_path")
        base = base_model_of(folder.path, settings["base_model_name_or_path"])
        revision = manifest.revision if manifest else None
        if not manifest and settings.get("revision") and not local_folder(base):
            require_access(base)
            revision = (await self._snapshot(base, settings["revision"])).path.name
        model = (await self.find(base, require_access, revision)).model
        model = model.quantised(manifest.options.get("quantization") if manifest else None)
        model = await self.with_template(model, _template_in(folder))
        return await self._cached((folder, model), lambda: _with_adapter(model, folder, step))

    async def _cached(self, key: tuple[Folder, str | Model], read: Callable[[], Weights]) -> Weights:
        if key not in self._known:
            async with self._reading:
                # A request that held the lock earlier may have read the same weights already.
                self._known[key] = self._known.get(key) or await asyncio.to_thread(read)
        self._known.move_to_end(key)
        while len(self._known) > _MAX_REMEMBERED:
            self._known.popitem(last=False)
        return self._known[key]


def download(name: str, revision: str | None = None, files: list[str] = _MODEL_FILES) -> Path:
    from huggingface_hub import is_offline_mode, snapshot_download

    log.info("Fetching %r", name)
    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=files,
                ignore_patterns=["*/*", "consolidated*"],
                # Even offline, some releases of huggingface_hub would ask the hub for a commit's files.
                local_files_only=is_offline_mode(),
            )
        )
    except Exception as error:  # The hub, its client and the network each raise errors of their own types.
        if isinstance(cause := as_arbor_error(error), StorageFull):
            raise StorageFull(f"the disk has no room for the model {name!r}: {cause}") from None
        reason = " ".join(str(error).split())
        raise ModelNotFound(
            f"the model {name!r} is no alias, run, folder or model on the hub: {reason}"
        ) from None


def _with_adapter(model: Model, saved: Folder, step: int) -> Weights:
    """Pair a base model with an adapter. Refuses one whose template needs tokens that the model lacks."""
    folder = saved.path
    adapter = check_adapter(folder, model.shapes)
    own_tokenizer = read_settings(folder / "tokenizer.json") if model.other_template else {}
    for token in own_tokenizer.get("added_tokens", []):
        in_base = model.chat.tokenizer.convert_tokens_to_ids(token["content"])
        if token["content"] in str(model.other_template) and token["id"] != in_base:
            raise InvalidInput(
                f"{folder}: its chat template uses {token['content']}, which only its own tokenizer has; "
                "merge it with PEFT, and save that tokenizer beside the result"
            )
    return Weights(model, saved, adapter.rank, frozenset(adapter.target_modules), step)


@lru_cache(_MAX_REMEMBERED)
def _description_of(folder: Folder) -> tuple[Manifest | None, dict[str, Any] | None]:
    """A folder's manifest and its adapter's config, if it has them. Each request for its model asks."""
    config = folder.path / ADAPTER_CONFIG
    return read_manifest(folder.path), read_settings(config) if config.is_file() else None


@lru_cache(_MAX_REMEMBERED)
def _template_in(adapter: Folder) -> str | None:
    """The chat template saved with an adapter. Older transformers put it in the tokenizer's config."""
    if (file := adapter.path / CHAT_TEMPLATE_FILE).is_file():
        return file.read_text("utf-8")
    template = read_settings(adapter.path / "tokenizer_config.json").get("chat_template")
    return template if isinstance(template, str) else None


def read_config(folder: Path) -> tuple[Any, str | None]:
    """Return the model's config, and its method of quantisation if it has one."""
    import_transformers()
    import transformers
    from transformers.models.auto.modeling_auto import (
        MODEL_FOR_CAUSAL_LM_MAPPING,
        MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    )

    check_files_are_plain(folder)
    settings = json.loads((folder / "config.json").read_bytes())
    if "auto_map" in settings and settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise InvalidInput(f"{folder} needs custom code, and Arbor runs no code of a model's")
    whole = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if whole.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not settings.get("is_decoder"):
        raise InvalidInput(f"{folder} is no causal language model: {whole.model_type} is an encoder")
    if type(whole) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InvalidInput(
            f"{folder} is no causal language model that Arbor can load: "
            f"transformers has no such model of the type {whole.model_type}"
        )
    return whole, quant_method(whole)


def _read_model(name: str, folder: Folder) -> Model:
    if not (folder.path / "config.json").is_file() or not any(folder.path.glob("*.safetensors")):
        raise ModelNotFound(f"{name} is not a model: it needs config.json and weights in safetensors files")
    whole, method = read_config(folder.path)
    config = whole.get_text_config()
    tokenizer = _read_tokenizer(folder.path)
    shapes = read_shapes(folder.path)
    size = size_of(whole, shapes)
    context_length = size.context_length or tokenizer.model_max_length
    chat = Chat(tokenizer, context_length, _end_tokens(folder.path, vars(config)), config.vocab_size)
    return Model(
        name,
        folder,
        chat,
        context_length,
        shapes,
        size,
        fingerprint(folder.path, in_full=Path(name).is_absolute()),
        method,
        {file.name: file.read_bytes() for file in side_files_in(folder.path)},
        quantization=size.quantization,
    )


def _read_tokenizer(folder: Path) -> Any:
    import_transformers()
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if tokenizer.is_fast and isinstance(tokenizer.backend_tokenizer.model, BPE):
        tokenizer.backend_tokenizer.model._resize_cache(_CACHED_WORDS)
    return tokenizer


def _end_tokens(folder: Path, config: dict[str, Any]) -> list[int]:
    file = folder / GENERATION_CONFIG
    return eos_tokens(read_settings(file) if file.is_file() else config)
