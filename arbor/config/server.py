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
from arbor.config.section import Settings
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
    except RuntimeError as error:  # `expanduser` raises this for ~name if there is no such user.
        raise InvalidInput(f"{path}: {error}") from None


def _check_keys(keys: Any) -> Any:
    """Validate the users' API keys. Errors omit names, since a typo like `alice:KEY` puts a key in one."""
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
# A command line, as a list or one string. Arguments that YAML parsed as numbers are turned back into strings.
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


class InferenceConfig(Settings):
    engine: Literal["auto", "sglang", "builtin"] = "auto"
    """`auto` takes SGLang if it is installed and can serve the run, and otherwise the built-in worker."""
    gpu_ids: GpuIds | None = None
    """The workers' GPUs. Unset, they get half of the GPUs, or share a single GPU with the trainer."""
    workers: PositiveInt | None = None
    """How many workers sample. Unset, as many as their GPUs allow, or 1 on a CPU or a Ray cluster."""
    tensor_parallel: PositiveInt = 1
    """GPUs for each SGLang worker."""
    command: Annotated[Words, Field(min_length=1)] | None = None
    """The command that starts SGLang, if it is in another environment."""
    args: Words = Field(default_factory=list)
    """More flags for SGLang."""
    max_total_tokens: PositiveInt | None = None
    """The most tokens in a worker's cache, which also bounds one sequence. The plan may lower it."""
    release_cache: bool | None = None
    """Whether SGLang gives up its cache during a step. Unset, it does when memory demands."""
    publish_in_memory: bool = True
    """Whether full weights may reach the workers through `/dev/shm`."""


class TrainingConfig(Settings):
    gpu_ids: GpuIds | None = None
    """The trainer's GPUs. Unset, it gets those that the workers leave."""
    processes: PositiveInt | None = None
    """The trainer's ranks. Unset, one for each of its GPUs, or 1 on a CPU or a Ray cluster."""
    machines: PositiveInt = 1
    """How many Ray nodes the ranks are spread over."""
    fsdp: bool = False
    """Whether the ranks divide the model among them."""
    accelerate_config: UserPath | None = None
    """A file for `accelerate launch`, which decides what this config leaves open."""
    defaults: RunOptions = RunOptions()
    """Run options for whatever a client leaves out."""
    save_seconds: NonNegativeFloat = 60
    """The least time between saves of the state that a run recovers from."""


Resources = dict[str, PositiveFloat]


class RayConfig(Settings):
    address: str
    """The Ray cluster to use: `auto`, or its head's HOST:PORT."""
    worker_resources: Resources = Field(default_factory=dict)
    """Ray resources for each worker besides its GPUs, such as `{CPU: 8}`."""
    trainer_resources: Resources = Field(default_factory=dict)
    """Ray resources for each machine of the trainer, besides its GPUs."""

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


class Timeouts(Settings):
    start: PositiveFloat = 1800
    """Seconds for one start of a worker or trainer."""
    step: PositiveFloat = 3600
    """Seconds for one piece of the trainer's work, such as a micro-batch or a save."""
    health: PositiveFloat = 120
    """Seconds for which a worker may fail to answer."""
    idle: PositiveFloat = 1800
    """Seconds without use before a run is parked or a model is unloaded."""


class Limits(Settings):
    body_bytes: PositiveInt = 64 * 2**20
    """The size of a request's body."""
    waiting_requests: PositiveInt = 16384
    """Choices that one user may have waiting or being sampled."""
    queued_groups: PositiveInt = 10_000
    """A run's groups, or Tinker calls, that wait to be trained."""
    queued_bytes: PositiveInt = 4 * 2**30
    """The size of a run's work that waits to be trained."""
    stored_samples: PositiveInt = 100_000
    """A live run's latest samples, which can still be posted; also the replies that an alias keeps."""
    sample_bytes: PositiveInt = 4 * 2**30
    """The size of a live run's stored samples, and of an alias's replies and feedback."""
    stored_groups: PositiveInt = 10_000
    """A run's trained groups that are kept, besides those that a replay needs."""
    group_bytes: PositiveInt = 4 * 2**30
    """The size of a run's kept groups; also of its evaluations' answers, and of its Tinker results."""
    file_bytes: PositiveInt = 64 * 2**30
    """The size of one user's uploaded files."""
    log_bytes: PositiveInt = 256 * 2**20
    """The size of all logs. The oldest lines go first."""
    snapshots: PositiveInt = 32
    """Unnamed copies of its weights that a Tinker or Loops run keeps for sampling."""
    models: PositiveInt | None = None
    """Base models and full-weights runs that are loaded at once. Unset, 1, or 4 on a CPU."""


class ServerConfig(Settings):
    storage_path: UserPath = Field(default=Path("~/.arbor"), validate_default=True)
    """The folder for runs, checkpoints and logs."""
    database_path: UserPath | None = None
    """A local file for the database, if the storage is on a network file system."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`auto` takes CUDA, else MPS, else the CPU. `cuda` demands GPUs, and on Ray waits for them."""
    dtype: Literal["auto", DType] = "auto"
    """`auto` takes bf16 where the hardware has it, else fp16 on an NVIDIA GPU, else fp32."""
    allow_unauthenticated: bool = False
    """Lets a server without keys answer other accounts, and listen beyond loopback."""
    api_keys: ApiKeys = Field(default_factory=dict)
    """Maps each user's name to their key."""
    models: ModelNames | None = None
    """The hub names and folders that may be loaded. If it is set, `chat_template` must be a name."""
    inference: InferenceConfig = InferenceConfig()
    training: TrainingConfig = TrainingConfig()
    ray: RayConfig | None = None
    timeouts: Timeouts = Timeouts()
    limits: Limits = Limits()
    inactivity_timeout: float | None = None
    """Has no effect, and lets arbor-ai's config files load. See `timeouts.idle`."""

    def share_hub_cache(self) -> None:
        """On Ray, cache hub downloads in the shared storage. Call this before importing huggingface_hub."""
        if self.ray and "HF_HOME" not in os.environ:
            os.environ.setdefault("HF_HUB_CACHE", str(self.storage_path / "hub"))
