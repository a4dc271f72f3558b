"""The server's config file."""

import os
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import yaml
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    model_validator,
)

from arbor.config.run import RunOptions
from arbor.config.section import Section
from arbor.errors import InvalidInput

DEFAULT_PORT = 7453

S = TypeVar("S", bound=Section)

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
    try:
        return path.expanduser().resolve()
    except RuntimeError as error:  # The home of a user who does not exist.
        raise InvalidInput(f"{path}: {error}") from None


def _check_keys(keys: Any) -> Any:
    """No message names a user, since a slip such as `alice:KEY` makes the key part of the name."""
    if isinstance(keys, dict):
        if not all(isinstance(key, str) and re.fullmatch(r"[!-~]+", key) for key in keys.values()):
            raise ValueError('each entry must be `name: "key"`, with a key of printable ASCII without spaces')
        if any(key.startswith("$") for key in keys.values()):
            raise ValueError("a key must not begin with $, since variables are not expanded")
        if len(set(keys.values())) < len(keys):
            raise ValueError("two users have the same key")
    return keys


GpuIds = Annotated[
    list[NonNegativeInt], Field(min_length=1), BeforeValidator(_as_list), AfterValidator(_distinct)
]
# A command line, as a list or as one string. YAML makes numbers of some of its words.
Words = Annotated[
    list[Annotated[str, Field(coerce_numbers_to_str=True)]],
    BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value),
]
UserPath = Annotated[Path, AfterValidator(_absolute)]
ApiKeys = Annotated[
    dict[Annotated[str, Field(min_length=1, coerce_numbers_to_str=True)], SecretStr],
    BeforeValidator(_check_keys),
]
ModelNames = Annotated[
    list[Annotated[str, Field(min_length=1)]],
    BeforeValidator(
        lambda value: re.split(r"\s*,\s*", value.strip(", ")) if isinstance(value, str) else value
    ),
]


class InferenceConfig(Section):
    engine: Literal["auto", "sglang", "builtin"] = "auto"
    gpu_ids: GpuIds | None = None
    workers: PositiveInt | None = None
    tensor_parallel: PositiveInt = 1
    command: Annotated[Words, Field(min_length=1)] | None = None
    args: Words = Field(default_factory=list)
    max_total_tokens: PositiveInt | None = None
    release_cache: bool | None = None


class TrainingConfig(Section):
    gpu_ids: GpuIds | None = None
    processes: PositiveInt | None = None
    machines: PositiveInt = 1
    fsdp: bool = False
    accelerate_config: UserPath | None = None
    defaults: RunOptions = RunOptions()
    save_seconds: NonNegativeFloat = 60


Resources = dict[str, PositiveFloat]


class RayConfig(Section):
    address: str
    worker_resources: Resources = Field(default_factory=dict)
    trainer_resources: Resources = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not re.fullmatch(r"auto|[\w.-]+:\d{1,5}", self.address):
            raise ValueError(
                "the address is `auto` or the head's HOST:PORT, and the server runs on one of the nodes"
            )
        if "GPU" in self.worker_resources | self.trainer_resources:
            raise ValueError(
                "GPUs follow from inference.workers, inference.tensor_parallel and training.processes"
            )
        return self


class Timeouts(Section):
    """In seconds."""

    start: PositiveFloat = 1800
    step: PositiveFloat = 3600
    health: PositiveFloat = 120
    idle: PositiveFloat = 1800


class Limits(Section):
    body_bytes: PositiveInt = 64 * 2**20
    waiting_requests: PositiveInt = 16384
    queued_groups: PositiveInt = 10_000
    stored_samples: PositiveInt = 100_000
    stored_groups: PositiveInt = 10_000
    snapshots: PositiveInt = 32
    models: PositiveInt | None = None


class ServerConfig(Section):
    storage_path: UserPath = Field(default=Path("~/.arbor"), validate_default=True)
    database_path: UserPath | None = None
    device: Literal["auto", "cpu"] = "auto"
    dtype: Literal["auto", DType] = "auto"
    allow_unauthenticated: bool = False
    api_keys: ApiKeys = Field(default_factory=dict)
    models: ModelNames | None = None
    inference: InferenceConfig = InferenceConfig()
    training: TrainingConfig = TrainingConfig()
    ray: RayConfig | None = None
    timeouts: Timeouts = Timeouts()
    limits: Limits = Limits()
    # In arbor-ai's files. It has no effect.
    inactivity_timeout: float | None = None

    def share_hub_cache(self) -> None:
        """A cluster's machines must all read what is downloaded. The hub's client reads this on import."""
        if self.ray and "HF_HOME" not in os.environ:
            os.environ.setdefault("HF_HUB_CACHE", str(self.storage_path / "hub"))


class FsdpConfig(Section):
    """The settings that are left out say how to wrap, load and save, which Arbor does in one way."""

    model_config = ConfigDict(extra="ignore")

    fsdp_version: Literal[2]
    fsdp_offload_params: Literal[False] = False
    fsdp_reshard_after_forward: Literal[True] = True
    fsdp_activation_checkpointing: bool = False


class AccelerateConfig(Section):
    """What Arbor itself must know of a file that it hands to `accelerate launch`."""

    model_config = ConfigDict(extra="ignore")

    distributed_type: Literal["NO", "MULTI_GPU", "MULTI_CPU", "FSDP"] = "NO"
    fsdp_config: FsdpConfig | None = None
    num_machines: PositiveInt = 1
    num_processes: PositiveInt | None = None
    gpu_ids: Literal["all"] | GpuIds = "all"
    # YAML reads an unquoted `no` as false.
    mixed_precision: Literal["no", False, "bf16"] | None = None
    use_cpu: bool = False

    @model_validator(mode="before")
    @classmethod
    def _drop_unused_fsdp(cls, values: Any) -> Any:
        if isinstance(values, dict) and (
            values.get("distributed_type") != "FSDP" or not values.get("fsdp_config")
        ):
            return {key: value for key, value in values.items() if key != "fsdp_config"}
        return values


class _UniqueKeyLoader(yaml.SafeLoader):
    """PyYAML lets a repeated key silently replace the first."""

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
        # Its own message quotes the value, which may be a key.
        raise InvalidInput(
            f"config file {file}: YAML gives this a meaning of its own, so quote it:\n{error.problem_mark}"
        ) from None
    except (OSError, ValueError, yaml.YAMLError, InvalidInput) as error:
        raise InvalidInput(f"config file {file}: {error}") from None


def load_config(file: Path | None, storage: Path | None = None) -> ServerConfig:
    """Read `file`, if there is one. `storage` overrides its `storage_path`."""
    config = _read(file, ServerConfig) if file else ServerConfig()
    if config.training.accelerate_config:
        config = _filled_from(_read(config.training.accelerate_config, AccelerateConfig), config)
    if fault := _fault_of_placement(config):
        raise InvalidInput(f"config file {file}: {fault}")
    return config.model_copy(update={"storage_path": _absolute(storage)}) if storage else config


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


def _filled_from(accelerate: AccelerateConfig, config: ServerConfig) -> ServerConfig:
    """accelerate's file decides what Arbor's own leaves open."""
    values = config.model_dump(exclude_unset=True, exclude={"api_keys"})
    if not {"gpu_ids", "processes"} & values["training"].keys():
        values["training"]["processes"] = accelerate.num_processes
        values["training"]["gpu_ids"] = None if accelerate.gpu_ids == "all" else accelerate.gpu_ids
    values["training"].setdefault("machines", accelerate.num_machines)
    if accelerate.distributed_type == "FSDP":
        values["training"].setdefault("fsdp", True)
        if accelerate.fsdp_config and accelerate.fsdp_config.fsdp_activation_checkpointing:
            values["training"].setdefault("defaults", {}).setdefault("gradient_checkpointing", True)
    if accelerate.mixed_precision is not None:
        values.setdefault("dtype", "bfloat16" if accelerate.mixed_precision == "bf16" else "float32")
    if accelerate.use_cpu:
        values.setdefault("device", "cpu")
    return ServerConfig.parse(values).model_copy(update={"api_keys": config.api_keys})
