"""What is asked of a new run. Each kind has a subclass that makes its record."""

import re
import time
import uuid
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from arbor.config.run import RunOptions
from arbor.runs.checkpoints.starting_weights import StartingWeights
from arbor.store.folders import Folders
from arbor.store.records import RunRecord


@dataclass(frozen=True, kw_only=True)
class NewRun(ABC):
    record_type: ClassVar[type[RunRecord]]

    # As the client named it, which may be a checkpoint.
    model: str
    options: RunOptions
    dialect: str
    user: str | None
    retry_key: str | None
    # For a client that chooses the id itself.
    id: str | None = None
    warnings: list[str] = field(default_factory=list)
    metadata: dict[str, Any] = field(default_factory=dict)

    @abstractmethod
    async def prepare(self, start: StartingWeights, ranks: int, folders: Folders) -> RunRecord:
        """Write any files of the run's own, and return its record for the caller to store."""

    def _common_fields(self, id_prefix: str, start: StartingWeights, ranks: int) -> dict[str, Any]:
        prefix = re.sub(r"[^A-Za-z0-9]+", "-", f"{id_prefix}-{start.options.suffix}-")
        return {
            "id": self.id or prefix + uuid.uuid4().hex[:12],
            "model": start.model.name,
            "options": start.options.model_dump(),
            "created_at": time.time(),
            "dialect": self.dialect,
            "metadata": self.metadata,
            "owner": self.user,
            "retry_key": self.retry_key,
            "revision": start.model.revision,
            "ranks": ranks,
            "earlier_steps": start.earlier_steps,
            "saved_step": 0 if start.checkpoint else None,
            "warnings": self.warnings + self.options.warnings() + start.warnings,
        }
