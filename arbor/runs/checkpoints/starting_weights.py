"""What a new run begins from: a base model, and perhaps a checkpoint's weights and optimizer."""

import asyncio
import shutil
from dataclasses import dataclass, field, replace

from arbor.config.basics import DEQUANTISED_FOR_TRAINING
from arbor.config.run import LoraOptions, RunOptions
from arbor.errors import InvalidInput
from arbor.protocol.adapter_files import rank_and_alpha
from arbor.protocol.filenames import TRAINING_FOLDER
from arbor.sampling.models.catalog import Catalog
from arbor.sampling.models.model import Folder, Model, Weights
from arbor.store.adapters import SavedAdapter, check_adapter
from arbor.store.folders import Folders, base_model_of
from arbor.store.manifests import Manifest, read_manifest
from arbor.store.records import Parent


@dataclass(frozen=True)
class StartingWeights:
    model: Model
    options: RunOptions
    checkpoint: Folder | None = None
    earlier_steps: int = 0
    warnings: list[str] = field(default_factory=list)
    parent: Parent | None = None

    async def copy_for(self, run_id: str, folders: Folders, step: int = 0) -> None:
        """Copy the checkpoint as the run's saved state at this step. It may then change or be deleted."""
        if self.checkpoint:
            ignore = shutil.ignore_patterns(*[] if self.options.resume else [TRAINING_FOLDER])
            async with folders.writing(folders.state(run_id, step), sync=True) as staging:
                await asyncio.to_thread(
                    shutil.copytree, self.checkpoint.path, staging, ignore=ignore, dirs_exist_ok=True
                )
                if not self.checkpoint.is_current:
                    raise InvalidInput(
                        f"{self.checkpoint.path} was saved again or deleted while it was read; try again"
                    )


async def find_starting_weights(
    name: str,
    options: RunOptions,
    asked: frozenset[str],
    user: str | None,
    catalog: Catalog,
    folders: Folders,
) -> StartingWeights:
    """`asked` names the options that the client has set. A checkpoint that is resumed sets the others."""
    if run := catalog.run(name, user):
        if run.state != "succeeded" or "final" not in run.checkpoints:
            raise InvalidInput(f"run {name} has no final checkpoint; give the path of one of its checkpoints")
        name = str(folders.checkpoint(run.id, "final"))
    weights = await catalog.find(name, user)
    folder = (weights.adapter or weights.model.folder).path
    manifest = read_manifest(folder)
    adds_adapter = not weights.adapter and options.adapter and asked & {"lora", "lora_config"}
    if manifest and manifest.resumable and options.resume and not adds_adapter:
        start = await _resuming(weights, manifest, options, asked, user, catalog)
    else:
        start = await _from_weights_alone(weights, options, manifest)
    if manifest and folder.parent.name == "checkpoints" and (run_id := folders.run_holding(folder)):
        start = replace(start, parent=Parent(run_id, folder.name, manifest.step))
    require_trainable(start.model.name, start.model.quantisation, start.options)
    # Without the option, a checkpoint keeps the template that it was trained with.
    template = weights.model.chat.tokenizer.chat_template
    if options.chat_template:
        template = await catalog.template_for(start.model, options.chat_template)
    return replace(start, model=await catalog.with_template(start.model, template))


async def _resuming(
    weights: Weights,
    manifest: Manifest,
    options: RunOptions,
    asked: frozenset[str],
    user: str | None,
    catalog: Catalog,
) -> StartingWeights:
    """With the checkpoint's optimizer, its place in the schedule, and its options."""
    # An earlier release's manifest has no options, so they come from its run, if that is still stored.
    run = catalog.run(manifest.job_id, user)
    saved = manifest.options or (run.options_to_resume if run else {})
    options = options.resuming(saved | {"lora": bool(weights.adapter), "lora_config": None}, asked)
    if weights.adapter:
        start = await _from_adapter(weights.model, weights.adapter, options)
        # The adapter's files spell its layers out, which would look like a change of options.
        if (as_asked := RunOptions.parse(saved).adapter) and as_asked.r == weights.rank:
            start = replace(start, options=start.options.model_copy(update={"lora_config": as_asked}))
    else:
        folder = weights.model.folder
        base = await catalog.find(base_model_of(folder.path, manifest.base_model), user, manifest.revision)
        start = StartingWeights(base.model, options, folder)
    lacks_rate = "learning_rate" not in saved.keys() | asked
    warnings = [f"the checkpoint records no learning_rate, so it is {options.learning_rate:g}"] * lacks_rate
    return replace(
        start, earlier_steps=manifest.earlier_steps + manifest.step, warnings=start.warnings + warnings
    )


async def _from_weights_alone(
    weights: Weights, options: RunOptions, manifest: Manifest | None
) -> StartingWeights:
    if manifest and not manifest.resumable:
        options = options.model_copy(update={"resume": False})
    if weights.adapter:
        return await _from_adapter(weights.model, weights.adapter, options)
    return StartingWeights(weights.model, options)


async def _from_adapter(model: Model, folder: Folder, options: RunOptions) -> StartingWeights:
    adapter = _options_of(await asyncio.to_thread(check_adapter, folder.path, model.shapes))
    warnings = [f"the checkpoint's adapter is trained, not {what}" for what in _conflicts(options, adapter)]
    options = options.model_copy(update={"lora": True, "lora_config": adapter})
    return StartingWeights(model, options, folder, warnings=warnings)


def _options_of(saved: SavedAdapter) -> LoraOptions:
    """For people and for planning. The trainer goes by the folder itself."""
    (rank, alpha), targets = rank_and_alpha(saved.config), saved.config.get("target_modules")
    return LoraOptions.parse(
        {"r": rank, "lora_alpha": alpha, "use_rslora": saved.config.get("use_rslora")}
        | {"target_modules": targets if isinstance(targets, list) else saved.target_modules}
    )


def require_trainable(name: str, quantisation: str | None, options: RunOptions) -> None:
    if quantisation and quantisation not in DEQUANTISED_FOR_TRAINING:
        raise InvalidInput(
            f"{name} is quantised with {quantisation}, which Arbor cannot train; "
            "use the model that it was made from"
        )
    if quantisation and not options.adapter:
        raise InvalidInput(
            f"{name} is quantised with {quantisation}, so its own weights cannot be trained; "
            "set lora, or use the model that it was made from"
        )


def _conflicts(options: RunOptions, saved: LoraOptions) -> list[str]:
    if not (asked := options.lora_config):
        return ["the full weights"] if options.lora is False else []
    # Only the trainer knows which layers `all-linear`, `all-attention` and `all-mlp` stand for.
    same_layers = "all-" in str(asked.target_modules) or {*asked.target_modules} == {*saved.target_modules}
    scale = {"r", "lora_alpha", "use_rslora"}
    same = same_layers and asked.model_dump(include=scale) == saved.model_dump(include=scale)
    return [] if same else ["the one in lora_config"]
