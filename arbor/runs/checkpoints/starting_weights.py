"""What a new run begins from: a base model, and perhaps a checkpoint's weights and optimizer."""

import asyncio
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from arbor.config.basics import TRAINABLE_QUANT_METHODS
from arbor.config.run import LearningRates, LoraOptions, RunOptions, Source
from arbor.errors import InvalidInput, ModelNotFound
from arbor.protocol.adapter_files import EXPERTS, rank_and_alpha
from arbor.protocol.filenames import TRAINING_FOLDER
from arbor.runs.options import Layers, resolve
from arbor.sampling.models.catalog import Catalog
from arbor.sampling.models.model import Folder, Model, Weights, require_quantisable
from arbor.store.adapters import SavedAdapter, check_adapter
from arbor.store.fingerprints import fingerprint
from arbor.store.folders import Folders, base_model_of
from arbor.store.manifests import Manifest, read_manifest
from arbor.store.records import Parent, RunRecord

_ADAPTER = ("lora", "lora_config")


class OtherAdapter(InvalidInput):
    """The run starts from a saved adapter, but its options ask for an adapter of another shape."""


@dataclass(frozen=True)
class StartingWeights:
    model: Model
    options: RunOptions
    checkpoint: Folder | None = None
    sources: dict[str, Source] = field(default_factory=dict)
    # The fingerprint of the checkpoint or adapter that the run starts from, if any.
    fingerprint: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    earlier_steps: int = 0
    warnings: list[str] = field(default_factory=list)
    parent: Parent | None = None

    async def copy_for(self, run_id: str, folders: Folders, step: int = 0) -> None:
        """Copy the starting checkpoint into the run's saved state, so the original may change or go."""
        if self.checkpoint:
            ignore = shutil.ignore_patterns(*[] if self.options.resume else [TRAINING_FOLDER])
            async with folders.writing(folders.state(run_id, step), sync=True) as staging:
                with self.checkpoint.reading():
                    await asyncio.to_thread(
                        shutil.copytree, self.checkpoint.path, staging, ignore=ignore, dirs_exist_ok=True
                    )
                self.checkpoint.require_current()


async def find_starting_weights(
    name: str, layers: Layers, rates: LearningRates, user: str | None, catalog: Catalog, folders: Folders
) -> StartingWeights:
    """Find a new run's model and resolve its options. A resumed checkpoint supplies any not requested."""
    # A mistake in the options is refused before a model is downloaded.
    wanted, asked = resolve(layers).options, resolve({"request": _about_the_adapter(layers)}).options
    weights = await _find(name, user, catalog, folders)
    model, folder = weights.model, weights.adapter or weights.model.folder
    manifest = read_manifest(folder.path)
    adds_adapter = asked.adapter and not weights.adapter
    resumed = manifest if manifest and manifest.resumable and wanted.resume and not adds_adapter else None
    saved = dict(resumed.options) if resumed else {}
    saved.pop("helpers", None)  # Helpers go with an agent, and not with the weights that it trained.
    if weights.adapter:
        with weights.adapter.reading():
            adapter = _options_of(await asyncio.to_thread(check_adapter, weights.adapter.path, model.shapes))
        _require_no_other(asked, adapter)
        # Prefer the LoRA options saved with the checkpoint. The adapter's own config spells out every layer,
        # and so would seem to differ from the request.
        as_asked = saved.get("lora_config") or (LoraOptions().model_dump() if saved.get("lora") else {})
        saved |= {
            "lora": True,
            "lora_config": as_asked if as_asked.get("r") == adapter.r else adapter.model_dump(),
        }
        if manifest:  # The server's default must not change the weights that the adapter was trained on.
            saved["quantization"] = model.quantization
    elif resumed:
        saved |= {"lora": False, "lora_config": None}
        base = base_model_of(folder.path, resumed.base_model)
        model = (await catalog.stored(base, user, resumed.revision)).model
    request = {
        key: value for key, value in layers["request"].items() if not (weights.adapter and key in _ADAPTER)
    }
    if manifest and not manifest.resumable:
        request["resume"] = False
    resolved = resolve({**layers, "request": request, "checkpoint": saved}, rates, model.size)
    require_trainable(model.name, model.quant_method, resolved.options)
    # Unless `chat_template` is given, a checkpoint keeps the template that it was trained with.
    template = weights.model.chat.tokenizer.chat_template
    if resolved.options.chat_template:
        template = await catalog.template_for(model, resolved.options.chat_template)
    checkpoint = folder if weights.adapter or resumed else None
    return StartingWeights(
        await catalog.with_template(model.quantised(resolved.options.quantization), template),
        resolved.options,
        checkpoint,
        resolved.sources,
        await fingerprint_of(weights) if checkpoint else None,
        metadata=resumed.metadata if resumed else {},
        earlier_steps=resumed.earlier_steps + resumed.step if resumed else 0,
        parent=_parent(folder, manifest, folders),
    )


async def require_same_weights(
    run: RunRecord, name: str, user: str | None, catalog: Catalog, folders: Folders
) -> None:
    """Refuses a model's name that does not stand for the weights that the run began from."""
    try:
        weights = await _find(name, user, catalog, folders)
    except ModelNotFound:
        if name == run.started_from:  # The starting checkpoint may be deleted, since the run has a copy.
            return
        raise
    if run.starting_fingerprint:
        is_same = await fingerprint_of(weights) == run.starting_fingerprint
    elif weights.adapter or run.earlier_steps:
        is_same = name == run.started_from
    else:
        # The run stays with its commit when a model on the hub is updated.
        is_pinned = name == run.model and not Path(name).is_absolute()
        is_same = is_pinned or weights.model.has_revision(run.revision or "")
    if not is_same:
        raise InvalidInput(
            f"the run named {run.name!r} began from the model {run.started_from or run.model!r}, and "
            f"{name!r} has other weights, or another config, tokenizer or template; choose another name"
        )


async def _find(name: str, user: str | None, catalog: Catalog, folders: Folders) -> Weights:
    if run := catalog.run_as_model(name, user):
        if run.state != "succeeded" or "final" not in run.checkpoints:
            raise InvalidInput(f"run {name} has no final checkpoint; give the path of one of its checkpoints")
        name = str(folders.checkpoint(run.id, "final"))
    return await catalog.find(name, user)


async def fingerprint_of(weights: Weights) -> str:
    if not weights.adapter:
        return weights.model.revision
    with weights.adapter.reading():
        return f"{weights.model.revision} {await asyncio.to_thread(fingerprint, weights.adapter.path)}"


def _about_the_adapter(layers: Layers) -> dict[str, Any]:
    return {key: value for key, value in layers["request"].items() if key in _ADAPTER}


def _parent(folder: Folder, manifest: Manifest | None, folders: Folders) -> Parent | None:
    run_id = folder.path.parent.name == "checkpoints" and folders.run_holding(folder.path)
    return Parent(run_id, folder.path.name, manifest.step) if manifest and run_id else None


def _options_of(saved: SavedAdapter) -> LoraOptions:
    """A saved adapter's settings as run options, for display and memory planning but not for the trainer."""
    (rank, alpha), targets = rank_and_alpha(saved.config), saved.config.get("target_modules")
    experts = [name for name in saved.target_modules if name == EXPERTS]
    return LoraOptions.parse(
        {"r": rank, "lora_alpha": alpha, "use_rslora": saved.config.get("use_rslora")}
        | {"target_modules": targets + experts if isinstance(targets, list) else saved.target_modules}
    )


def require_trainable(name: str, quant_method: str | None, options: RunOptions) -> None:
    if quant_method not in (None, *TRAINABLE_QUANT_METHODS):
        raise InvalidInput(
            f"{name} is quantised with {quant_method}, which Arbor cannot train; "
            "use the model that it was made from"
        )
    if quant_method and not options.adapter:
        raise InvalidInput(
            f"{name} is quantised with {quant_method}, so its own weights cannot be trained; "
            "set lora, or use the model that it was made from"
        )
    if options.quantization:
        require_quantisable(name, quant_method)
        if not options.adapter:
            raise InvalidInput("quantization: weights in 4 bits cannot be trained themselves; set lora")


def _require_no_other(asked: RunOptions, saved: LoraOptions) -> None:
    """Refuses options that ask for another adapter than the saved one, whose shape cannot change."""
    advice = (
        "leave that option out, or merge the adapter with `arbor export --merge` and start from the result"
    )
    if asked.lora is False:
        raise OtherAdapter(f"lora is false, but the model is an adapter; {advice}")
    if asked.lora_config and (names := _differences(asked.lora_config, saved)):
        raise OtherAdapter(
            f"lora_config: the model is an adapter with {names[0]} {getattr(saved, names[0])}; {advice}"
        )


def _differences(wanted: LoraOptions, saved: LoraOptions) -> list[str]:
    """The settings that were asked for, and that a saved adapter does not have."""
    scale = sorted(wanted.model_fields_set & {"r", "lora_alpha", "use_rslora"})
    names = [name for name in scale if getattr(wanted, name) != getattr(saved, name)]
    # Only the trainer knows which layers `all-linear`, `all-attention` and `all-mlp` stand for.
    if "all-" not in str(wanted.target_modules) and {*wanted.target_modules} != {*saved.target_modules}:
        names.append("target_modules")
    return names
