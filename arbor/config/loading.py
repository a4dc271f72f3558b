"""Reading the config file."""

from pathlib import Path
from typing import Any, TypeVar

import yaml

from arbor.config.accelerate import AccelerateConfig, filled_from
from arbor.config.section import Section
from arbor.config.server import ServerConfig, absolute
from arbor.errors import InvalidInput

S = TypeVar("S", bound=Section)


class _UniqueKeyLoader(yaml.SafeLoader):
    """A YAML loader that refuses a repeated key. PyYAML would silently keep the last value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _read(file: Path, section: type[S]) -> S:
    try:
        with file.expanduser().open("rb") as stream:
            return section.parse(yaml.load(stream, _UniqueKeyLoader) or {})
    except (yaml.constructor.ConstructorError, yaml.composer.ComposerError) as error:
        # PyYAML's own message is not shown, since it quotes the offending value, which may be an API key.
        raise InvalidInput(
            f"config file {file}: YAML gives this a meaning of its own, so quote it:\n{error.problem_mark}"
        ) from None
    except (OSError, ValueError, yaml.YAMLError, InvalidInput) as error:
        raise InvalidInput(f"config file {file}: {error}") from None


def load_config(file: Path | None, storage: Path | None = None) -> ServerConfig:
    """Read the server's config from `file`, or take the defaults. `storage` overrides `storage_path`."""
    config = _read(file, ServerConfig) if file else ServerConfig()
    if config.training.accelerate_config:
        config = filled_from(_read(config.training.accelerate_config, AccelerateConfig), config)
    if fault := _fault_of_placement(config):
        raise InvalidInput(f"config file {file}: {fault}")
    return config.model_copy(update={"storage_path": absolute(storage)}) if storage else config


def _fault_of_placement(config: ServerConfig) -> str | None:
    training = config.training
    if not config.ray:
        return "several training.machines need ray.address" if training.machines > 1 else None
    if config.inference.gpu_ids or training.gpu_ids:
        return "Ray chooses the GPUs, so give inference.workers and training.processes instead of gpu_ids"
    if (training.processes or 1) % training.machines:
        return "training.processes must be a multiple of training.machines"
    if not config.database_path:
        return "with Ray the storage is shared, so database_path must name a file on the server's own disk"
    return None
