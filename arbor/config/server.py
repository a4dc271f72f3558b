"""The server's settings."""

import os
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    model_validator,
)

from arbor.config.basics import DType
from arbor.config.run import RunOptions
from arbor.config.section import Section
from arbor.errors import InvalidInput


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return [value] if isinstance(value, int) else value


def _distinct(ids: list[int]) -> list[int]:
    if len(set(ids)) < len(ids):
        raise ValueError("names a GPU twice")
    return ids


def absolute(path: Path) -> Path:
    try:
        return path.expanduser().resolve()
    except RuntimeError as error:  # ~name, for a user who does not exist.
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
UserPath = Annotated[Path, AfterValidator(absolute)]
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
    publish_in_memory: bool = True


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
    queued_bytes: PositiveInt = 4 * 2**30
    stored_samples: PositiveInt = 100_000
    sample_bytes: PositiveInt = 4 * 2**30
    stored_groups: PositiveInt = 10_000
    group_bytes: PositiveInt = 4 * 2**30
    file_bytes: PositiveInt = 64 * 2**30
    log_bytes: PositiveInt = 256 * 2**20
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
    # Accepted so that arbor-ai's config files load. It has no effect.
    inactivity_timeout: float | None = None

    def share_hub_cache(self) -> None:
        """A cluster's machines must all read what is downloaded. The hub's client reads this on import."""
        if self.ray and "HF_HOME" not in os.environ:
            os.environ.setdefault("HF_HUB_CACHE", str(self.storage_path / "hub"))
