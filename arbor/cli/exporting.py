"""`arbor export`: writes a run's checkpoint as an adapter or a whole model that other programs can load."""

import asyncio
import json
import shutil
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from arbor.cli.stored_runs import StoredRuns
from arbor.config.basics import DType
from arbor.errors import ArborError, InvalidInput, NotFound, ProcessFailed, as_arbor_error
from arbor.processes.sites import run_module
from arbor.protocol.filenames import ADAPTER_CONFIG, MANIFEST_FILE, TRAINING_FOLDER
from arbor.sampling.models.loading import ModelLoader, local_folder
from arbor.sampling.models.model import Folder, Model, Weights
from arbor.sampling.models.standalone import make_standalone, set_sampling
from arbor.store.folders import base_model_of
from arbor.store.manifests import read_manifest
from arbor.store.records import RunRecord
from arbor.store.tinker_paths import SCHEMES, TinkerPath

_TRIES, _PAUSE_SECONDS = 20, 0.05


def find_checkpoint(source: str, name: str | None, storage: Path) -> Path:
    if not ((folder := local_folder(source)) and (folder / MANIFEST_FILE).is_file()):
        time.sleep(_PAUSE_SECONDS)  # A checkpoint's folder vanishes briefly while a run overwrites it.
        folder = local_folder(source)
    is_path = folder or source.startswith(("/", "~", "."))
    if name and (is_path or source.startswith(SCHEMES)):
        raise InvalidInput("--checkpoint goes with a run's name or id")
    if is_path:
        if not (folder and (folder / MANIFEST_FILE).is_file()):
            raise InvalidInput(f"{source} is not a checkpoint's folder")
        return folder
    if source.startswith(SCHEMES):
        address = TinkerPath.parse(source)
        source, name = address.run_id, address.name
    stored = StoredRuns(storage)
    names = list((run := stored.find(source)).listed_checkpoints)
    if not names and run.live:
        raise NotFound(f"run {run.id} has no checkpoint yet; let it finish, or save one with run.checkpoint")
    if not names or name not in (None, *names):
        raise NotFound(f"the checkpoints of run {run.id} are: {', '.join(names) or 'none'}")
    return stored.folders.checkpoint(run.id, name or _result_of(run, stored))


def _result_of(run: RunRecord, stored: StoredRuns) -> str:
    """The name of the best-scoring checkpoint, or the newest if the run's final weights were not scored."""
    listed, best = run.listed_checkpoints, run.best_evaluation
    last_evaluated = max((each.policy_version for each in stored.evaluations(run)), default=0)
    went_on = "final" in listed and listed["final"].step > last_evaluated
    of_best = [name for name, saved in listed.items() if best and saved.step == best.policy_version]
    return of_best[0] if of_best and not went_on else next(reversed(listed))


def export_checkpoint(folder: Path, destination: Path, merge: bool, dtype: DType) -> str:
    """Export a checkpoint, whole or not at all. Returns a description, such as "an adapter", for the user."""
    try:
        destination = destination.expanduser().resolve()
        if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
            raise InvalidInput(f"{destination} exists already")
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".arbor-", dir=destination.parent) as scratch:
            copy, whole = _copy_of_one_save(folder, Path(scratch, "copy")), Path(scratch, "whole")
            manifest = read_manifest(copy)
            as_adapter = (copy / ADAPTER_CONFIG).is_file() and not merge
            if as_adapter and dtype != "float32":
                raise InvalidInput("--dtype is for a whole model; add --merge")
            if not as_adapter:
                _write_whole_model(copy, folder, whole, dtype)
            result = copy if as_adapter else whole
            set_sampling(result, manifest.options if manifest else {})
            # safetensors makes its files readable by their owner alone, so they get the folder's permissions.
            for file in result.glob("*.safetensors"):
                file.chmod(result.stat().st_mode & 0o666)
            result.rename(destination)
    except OSError as error:
        raise as_arbor_error(error) from None
    base = ", for its base model in 4 bits," if manifest and manifest.options.get("quantization") else ""
    return f"an adapter{base}" if as_adapter else f"a whole model in {dtype}"


def _copy_of_one_save(folder: Path, copy: Path) -> Path:
    """Copy a checkpoint without its optimizer. If a live run saves it again meanwhile, copy it anew."""
    for _ in range(_TRIES):
        before = Folder.at(folder)
        with suppress(FileNotFoundError, shutil.Error):
            shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(TRAINING_FOLDER))
            if before.stamp and before.is_current:
                break
        if before.stamp and before.is_current:
            raise ProcessFailed(f"{folder} could not be copied to {copy.parent.parent}; is the disk full?")
        shutil.rmtree(copy, ignore_errors=True)
        time.sleep(_PAUSE_SECONDS)
    else:
        raise NotFound(f"{folder} was deleted, or kept being saved again while it was read")
    if (file := copy / ADAPTER_CONFIG).is_file():
        config = json.loads(file.read_bytes())
        config["base_model_name_or_path"] = base_model_of(folder, config["base_model_name_or_path"])
        file.write_text(json.dumps(config, indent=2))
    return copy


def _write_whole_model(copy: Path, original: Path, destination: Path, dtype: DType) -> None:
    weights = _find(str(copy))
    base = weights.model if weights.adapter else _base_of_full_weights(weights, original)
    paths = (
        weights.model.folder.path,
        weights.adapter.path if weights.adapter else "",
        base.folder.path if base else "",
    )
    done = run_module(
        "arbor.modeling.merging", dtype, weights.model.quantization or "", *map(str, paths), str(destination)
    )
    if done.returncode:
        raise ProcessFailed(f"the model could not be written: {done.stderr.strip()[-1000:]}")
    make_standalone(destination, base or weights.model, has_all_parts=base is not None)


def _base_of_full_weights(weights: Weights, original: Path) -> Model | None:
    """The model that a checkpoint was trained from, with the checkpoint's chat template. None if missing."""
    manifest, chat = read_manifest(weights.model.folder.path), weights.model.chat
    with suppress(ArborError):
        if manifest:
            base = _find(base_model_of(original, manifest.base_model), manifest.revision).model
            is_other = chat.tokenizer.chat_template != base.chat.tokenizer.chat_template
            return replace(base, chat=chat, other_template=chat.tokenizer.chat_template if is_other else None)
    return None


def _find(name: str, revision: str | None = None) -> Weights:
    return asyncio.run(ModelLoader().find(name, lambda _: None, revision))
