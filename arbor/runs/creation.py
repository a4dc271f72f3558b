"""A request to create a run. Each kind (GRPO, Tinker, fine-tuning) subclasses it to build its record."""

import re
import time
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from arbor.config.run import GRPO_RATES, LearningRates
from arbor.runs.checkpoints.starting_weights import StartingWeights
from arbor.runs.options import Layers, Resolved, default_rate, require_sound, without_effect
from arbor.store.folders import Folders
from arbor.store.records import ClientKind, RunRecord


def new_run_id(prefix: str, label: str | None) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "-", f"{prefix}-{(label or '')[:64]}-") + uuid.uuid4().hex[:12]


@dataclass(frozen=True, kw_only=True)
class NewRun(ABC):
    record_type: ClassVar[type[RunRecord]]

    # The model as the client named it, which may be a checkpoint.
    model: str
    # The options that the request gives, and the defaults for the others.
    layers: Layers
    client_kind: ClientKind
    user: str | None
    retry_key: str | None
    # The run's id, if the client chooses it, as Tinker's SDK does.
    id: str | None = None
    name: str | None = None
    # The id of a client that will send heartbeats.
    holder: str | None = None
    warnings: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)
    loop_options: dict[str, Any] = field(default_factory=dict)

    @property
    def rates(self) -> LearningRates:
        return GRPO_RATES

    @abstractmethod
    async def prepare(self, start: StartingWeights, ranks: int, folders: Folders) -> RunRecord:
        """Write any files of the run's own, and return its record for the caller to store."""

    def _common_fields(self, id_prefix: str, start: StartingWeights, ranks: int) -> dict[str, Any]:
        resolved = Resolved(start.options, start.sources)
        require_sound(resolved, start.model.size, start.model.context_length, start.earlier_steps)
        return {
            "id": self.id or new_run_id(id_prefix, start.options.suffix or self.name),
            "model": start.model.name,
            "name": self.name,
            "started_from": self.model,
            "parent": start.parent,
            "chat_template": start.model.other_template,
            "starting_fingerprint": start.fingerprint,
            "options": start.options.model_dump(),
            "asked": dict(self.layers["request"]),
            "sources": start.sources,
            "loop_options": self.loop_options,
            "default_learning_rate": default_rate(start.options.adapter, self.rates, start.model.size),
            "created_at": time.time(),
            "client_kind": self.client_kind,
            "metadata": self.metadata or start.metadata,
            "trained_metadata": start.metadata,
            "owner": self.user,
            "retry_key": self.retry_key,
            "revision": start.model.revision,
            "ranks": ranks,
            "earlier_steps": start.earlier_steps,
            "saved_step": 0 if start.checkpoint else None,
            "warnings": self.warnings + without_effect(resolved) + start.warnings,
        }
