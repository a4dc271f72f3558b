"""An inference engine's interface: it is given a workload, offers setups, and starts a planned worker."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from arbor.config.basics import DType
from arbor.config.server import InferenceConfig
from arbor.errors import InvalidInput
from arbor.processes.devices import Layout
from arbor.processes.sites import HostAndPort
from arbor.sampling.models.size import ModelSize
from arbor.sampling.workers.engines import wire
from arbor.sampling.workers.generation import Generation
from arbor.store.adapters import SavedAdapter
from arbor.store.weights import Shapes

MIN_CACHE_TOKENS = 4096


@dataclass(frozen=True)
class Workload:
    """What workers are asked to serve, or are able to."""

    size: ModelSize
    dtype: DType
    # The highest rank of an adapter; 0 for none.
    adapter_rank: int = 0
    # Such as `q_proj`.
    adapter_layers: frozenset[str] = frozenset()
    # Only a wish: workers without it still serve.
    fp32_head: bool = False

    def covers(self, other: "Workload") -> bool:
        return self.adapter_rank >= other.adapter_rank and self.adapter_layers >= other.adapter_layers


@dataclass(frozen=True)
class Setup:
    """One way for an engine to run a worker. Bytes are those on each of its devices."""

    engine: "Engine"
    # It may be more than was asked for, so that later runs can share the workers.
    serves: Workload
    # All but the cache: weights, adapters, the CUDA context and what a forward pass takes.
    fixed_bytes: float
    token_bytes: float
    # With a smaller cache, the engine's next setup is the better one.
    good_cache_tokens: int = MIN_CACHE_TOKENS
    most_cache_tokens: float = math.inf
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class WorkerPlan:
    setup: Setup
    # The cache holds at least so many. With a GPU to itself, an engine may find room for more.
    cache_tokens: int
    leaves_room_for_a_trainer: bool = False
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
    """A subclass's constructor refuses the settings that it cannot honour."""

    # Its value of `inference.engine`.
    name: ClassVar[str]
    # Whether a worker can give its cache's memory up for a while.
    can_release_cache: ClassVar[bool] = False
    # Whether a worker can make new full weights ready while it samples from the old.
    can_stage_weights: ClassVar[bool] = False

    def __init__(self, config: InferenceConfig, layout: Layout) -> None:
        self._config, self._layout = config, layout

    @classmethod
    @abstractmethod
    def suits(cls, config: InferenceConfig, layout: Layout) -> bool:
        """Whether it is a good choice for a user who has not named an engine."""

    @abstractmethod
    def setups(self, workload: Workload) -> list[Setup]:
        """The ways to run a worker for it, from the fastest to the one that takes the least memory."""

    @abstractmethod
    def command(
        self, model: Path, plan: WorkerPlan, address: HostAndPort, key: str, scratch: Path
    ) -> WorkerCommand:
        """Starts a worker that demands `key` of its callers. `scratch` is an unused path in the storage."""

    def objection(self, workload: Workload) -> str | None:
        """Why it cannot serve this here, if so."""
        return None

    def adaptable_layers(self, size: ModelSize) -> frozenset[str]:
        return size.layer_names

    def warn_of_unused_settings(self) -> None:  # noqa: B027 (an engine may use them all)
        """Called on the engine that the server prefers."""

    @property
    def needs_router(self) -> bool:
        return len(self._layout.workers) > 1

    @property
    def why_seeds_are_ignored(self) -> str | None:
        return None

    def require_seeds(self) -> None:
        if why := self.why_seeds_are_ignored:
            raise InvalidInput(f"seed: {why}")

    def readable_folder(self, adapter: SavedAdapter, base: Shapes, scratch: Path) -> Path:
        """The folder to load this adapter from: its own, or the unused path `scratch` with a copy in it."""
        return adapter.folder

    def request(
        self, generation: Generation, adapter: str | None, seed: int, priority: int
    ) -> dict[str, Any]:
        """The body for /generate that asks for the rest of this generation."""
        return wire.request(generation, adapter, None if self.why_seeds_are_ignored else seed, priority)

    def receive(self, generation: Generation, payload: bytes, weight_version: str) -> None:
        """Add a whole reply, or one event of a stream, to the generation."""
        wire.receive(generation, payload, weight_version)
