"""The interface of an inference engine: it estimates its memory for a model, and gives a worker's command."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from arbor.config.basics import DType
from arbor.config.server import InferenceConfig
from arbor.errors import InvalidInput
from arbor.processes.devices import Layout
from arbor.processes.sites import HostAndPort
from arbor.sampling.models.model import Weights
from arbor.sampling.models.size import ModelSize
from arbor.store.adapters import SavedAdapter
from arbor.store.weights import Shapes

MIN_CACHE_TOKENS = 4096


@dataclass(frozen=True)
class Workload:
    """A model, its precision and its adapters, as workers are asked to serve them or are able to."""

    size: ModelSize
    dtype: DType
    # The highest LoRA rank among the adapters to serve, or 0 if there are no adapters.
    adapter_rank: int = 0
    # The names of the layers that adapters may change, such as `q_proj`.
    adapter_layers: frozenset[str] = frozenset()
    # Whether to compute logits in float32. It is only a preference: running workers without it are reused.
    fp32_head: bool = False
    # Whether a run trains full weights. It then replaces the base weights, which nothing else can share.
    replaces_weights: bool = False
    # The tokens of the longest sequence, for which the KV cache must have room. 0 if no length is promised.
    context: int = 0

    def with_adapters_of(self, others: Iterable[Weights]) -> "Workload":
        rank, layers = self.adapter_rank, self.adapter_layers
        for weights in others:
            rank, layers = max(rank, weights.rank), layers | weights.layers
        return replace(self, adapter_rank=rank, adapter_layers=layers)

    def covers(self, other: "Workload") -> bool:
        return self.adapter_rank >= other.adapter_rank and self.adapter_layers >= other.adapter_layers


@dataclass(frozen=True)
class Setup:
    """One way for an engine to run a worker, and the memory that the worker then takes on each device."""

    engine: "Engine"
    # What the worker can serve. This may exceed the request, so that later runs can share the worker.
    serves: Workload
    # The memory apart from the KV cache: weights, adapters, the CUDA context and a forward pass.
    fixed_bytes: float
    token_bytes: float
    # If fewer tokens than this fit in the KV cache, memory planning prefers a slower, smaller configuration.
    good_cache_tokens: int = MIN_CACHE_TOKENS
    most_cache_tokens: float = math.inf
    flags: tuple[str, ...] = ()
    # The part of `fixed_bytes` that a trainer on the same device uses as its frozen base model.
    lent_bytes: float = 0
    # The part of `fixed_bytes` that is set aside for helpers' workers on the same device.
    helper_bytes: float = 0

    def beside_helpers(self, needed: float) -> "Setup":
        return replace(self, fixed_bytes=self.fixed_bytes + needed, helper_bytes=needed)

    @property
    def wanted_cache_tokens(self) -> int:
        return max(self.good_cache_tokens, self.serves.context)


@dataclass(frozen=True)
class WorkerPlan:
    setup: Setup
    # The tokens that the worker's KV cache must hold. With a GPU to itself, an engine may fit more.
    cache_tokens: int
    # Whether a trainer or other workers need the rest of the device's memory.
    shares_the_device: bool = False
    releases_cache: bool = False

    @property
    def bytes_between_steps(self) -> float:
        return self.setup.fixed_bytes + self.cache_tokens * self.setup.token_bytes

    @property
    def bytes_during_steps(self) -> float:
        return self.setup.fixed_bytes if self.releases_cache else self.bytes_between_steps


@dataclass(frozen=True)
class WorkerCommand:
    words: list[str]
    environment: dict[str, str] = field(default_factory=dict)


class Engine(ABC):
    """An inference program that workers run. A subclass's constructor refuses settings it cannot honour."""

    # The value of the setting `inference.engine` that selects this engine.
    name: ClassVar[str]
    # Whether a worker can free its KV cache for a while, to lend the memory to a trainer.
    can_release_cache: ClassVar[bool] = False
    # Whether a worker computes with the trainer's own layers, and so takes any adapter that it can train.
    shares_the_trainers_layers: ClassVar[bool] = False

    def __init__(self, config: InferenceConfig, layout: Layout) -> None:
        self._config, self._layout = config, layout

    @classmethod
    @abstractmethod
    def suits(cls, config: InferenceConfig, layout: Layout) -> bool:
        """Whether `inference.engine: auto` may choose this engine on these devices."""

    @abstractmethod
    def setups(self, workload: Workload) -> list[Setup]:
        """The ways to run a worker for this workload, from the fastest to the leanest in memory."""

    @abstractmethod
    def command(
        self, model: Path, plan: WorkerPlan, address: HostAndPort, key: str, scratch: Path
    ) -> WorkerCommand:
        """The command that starts a worker with the API key `key`. `scratch` is a free path for its use."""

    def objection(self, workload: Workload) -> str | None:
        """Why this engine cannot serve the workload on these devices, or None if it can."""
        return None

    def adaptable_layers(self, size: ModelSize) -> frozenset[str]:
        return size.layer_names

    def warn_of_unused_settings(self) -> None:  # noqa: B027 (an engine may use them all)
        """Log the inference settings that this engine ignores. Called only on the first-choice engine."""

    @property
    def why_seeds_are_ignored(self) -> str | None:
        return None

    def require_seeds(self) -> None:
        if why := self.why_seeds_are_ignored:
            raise InvalidInput(f"seed: {why}")

    def readable_folder(self, adapter: SavedAdapter, base: Shapes, scratch: Path) -> Path:
        """A folder from which this engine can load the adapter: the original, or a copy made at `scratch`."""
        return adapter.folder
