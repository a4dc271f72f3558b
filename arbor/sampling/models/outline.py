"""What can be known of a model before its weights are downloaded."""

import json
from dataclasses import dataclass
from pathlib import Path

from arbor.errors import InvalidInput, ModelNotFound
from arbor.processes.sites import run_module
from arbor.protocol.adapter_files import bare_name
from arbor.sampling.models.loading import download, local_folder, read_config, reading_model
from arbor.sampling.models.size import ModelSize, size_of
from arbor.store.weights import Shapes, read_shapes


@dataclass(frozen=True)
class Outline:
    name: str
    size: ModelSize
    # How the model's files are quantised, if they are.
    quant_method: str | None = None


def outline_of(name: str) -> Outline:
    """Describe the model with this hub name or folder. Only its config is downloaded."""
    local = local_folder(name)
    if not local and name.startswith(("/", "~", ".")):
        raise ModelNotFound(f"there is no model in the folder {name!r}")
    folder = local or download(name, files=["config.json"])
    if not (folder / "config.json").is_file():
        raise ModelNotFound(f"{name} has no config.json; for an adapter, name its base model")
    with reading_model(name):
        config, method = read_config(folder)
        # Shapes are read only from a local folder, since the hub's cache may hold just some of the weights.
        shapes = (local and read_shapes(local)) or _shapes_by_config(folder)
        return Outline(name, size_of(config, shapes), method)


def _shapes_by_config(folder: Path) -> Shapes:
    """The shapes of a model's tensors, from a child process that builds the model, since that needs torch."""
    built = run_module("arbor.modeling.shapes", str(folder), seconds=600)
    if built.returncode:
        cause = [line for line in built.stderr.splitlines() if "Error: " in line] or [built.stderr[-500:]]
        raise InvalidInput(f"transformers cannot build a language model from its config.json: {cause[-1]}")
    return {
        bare_name(name): tuple(shape) for name, shape in json.loads(built.stdout.splitlines()[-1]).items()
    }
