"""`arbor export`."""

import asyncio
import json
import shutil
import tempfile
from pathlib import Path

from arbor.cli.stored_runs import StoredRuns
from arbor.config.basics import DType
from arbor.errors import InvalidInput, NotFound, ProcessFailed, as_arbor_error
from arbor.processes.sites import run_module
from arbor.protocol.filenames import ADAPTER_CONFIG, MANIFEST_FILE, TRAINING_FOLDER
from arbor.sampling.models.loading import ModelLoader, local_folder
from arbor.sampling.models.standalone import make_standalone
from arbor.store.folders import base_model_of
from arbor.store.tinker_paths import SCHEMES, TinkerPath


def find_checkpoint(source: str, name: str | None, storage: Path) -> Path:
    is_path = (folder := local_folder(source)) or source.startswith(("/", "~", "."))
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
    return stored.folders.checkpoint(run.id, name or names[-1])


def export_checkpoint(folder: Path, destination: Path, merge: bool, dtype: DType) -> str:
    """The destination appears whole or not at all. Returns what it holds, in words."""
    as_adapter = (folder / ADAPTER_CONFIG).is_file() and not merge
    if as_adapter and dtype != "float32":
        raise InvalidInput("--dtype is for a whole model; add --merge")
    try:
        destination = destination.expanduser().resolve()
        if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
            raise InvalidInput(f"{destination} exists already")
        destination.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".arbor-", dir=destination.parent) as scratch:
            staging = Path(scratch, "export")
            if as_adapter:
                shutil.copytree(folder, staging, ignore=shutil.ignore_patterns(TRAINING_FOLDER))
                config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
                config["base_model_name_or_path"] = base_model_of(folder, config["base_model_name_or_path"])
                (staging / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))
            else:
                _write_whole_model(folder, staging, dtype)
            # safetensors makes them readable by their owner alone.
            for file in staging.glob("*.safetensors"):
                file.chmod(staging.stat().st_mode & 0o666)
            staging.rename(destination)
    except OSError as error:
        raise as_arbor_error(error) from None
    return "an adapter" if as_adapter else f"a whole model in {dtype}"


def _write_whole_model(folder: Path, destination: Path, dtype: DType) -> None:
    weights = asyncio.run(ModelLoader().find(str(folder), require_access=lambda _: None))
    paths = weights.model.folder.path, weights.adapter.path if weights.adapter else "", destination
    done = run_module("arbor.modeling.merging", dtype, *map(str, paths))
    if done.returncode:
        raise ProcessFailed(f"the model could not be written: {done.stderr.strip()[-1000:]}")
    make_standalone(destination, weights.model)
