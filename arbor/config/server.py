"""The server's config file."""

from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt

from arbor.config.run import RunOptions
from arbor.config.section import Section
from arbor.errors import InvalidInput

DEFAULT_PORT = 7453

DType = Literal["float32", "bfloat16"]


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return [value] if isinstance(value, int) else value


def _distinct(ids: list[int]) -> list[int]:
    if len(set(ids)) < len(ids):
        raise ValueError("names a GPU twice")
    return ids


def _absolute(path: Path) -> Path:
    return path.expanduser().resolve()


GpuIds = Annotated[
    list[NonNegativeInt], Field(min_length=1), BeforeValidator(_as_list), AfterValidator(_distinct)
]
UserPath = Annotated[Path, AfterValidator(_absolute)]


class InferenceConfig(Section):
    gpu_ids: GpuIds | None = None
    max_total_tokens: PositiveInt | None = None


class TrainingConfig(Section):
    gpu_ids: GpuIds | None = None
    defaults: RunOptions = RunOptions()


class ServerConfig(Section):
    storage_path: UserPath = Field(default=Path("~/.arbor"), validate_default=True)
    device: Literal["auto", "cpu"] = "auto"
    dtype: Literal["auto", DType] = "auto"
    allow_unauthenticated: bool = False
    inference: InferenceConfig = InferenceConfig()
    training: TrainingConfig = TrainingConfig()


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML lets a repeated key silently replace the first."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def load_config(file: Path | None, storage: Path | None = None) -> ServerConfig:
    """Read `file`, if there is one. `storage` overrides its `storage_path`."""
    config = ServerConfig()
    if file is not None:
        try:
            with file.expanduser().open("rb") as stream:
                config = ServerConfig.parse(yaml.load(stream, _UniqueKeyLoader) or {})
        except (OSError, yaml.YAMLError, InvalidInput) as error:
            raise InvalidInput(f"config file {file}: {error}") from None
    return config.model_copy(update={"storage_path": _absolute(storage)}) if storage else config
