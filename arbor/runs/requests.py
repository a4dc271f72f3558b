"""What callers want of a run beyond its record. None of it is stored: after a crash, they ask again."""

from dataclasses import dataclass, field
from typing import Any

from arbor.errors import ArborError
from arbor.store.records import Ending, RunRecord

_TERMINATION = Ending("succeeded", saves_final_checkpoint=True)


@dataclass(eq=False)
class CheckpointRequest:
    name: str
    # The checkpoint is saved once this step has been trained.
    step: int
    metadata: dict[str, Any]
    done: bool = False
    error: ArborError | None = None


@dataclass(eq=False)
class TerminateRequest:
    # Why the final checkpoint could not be saved. The run then goes on.
    error: ArborError | None = None


@dataclass
class Requests:
    checkpoints: list[CheckpointRequest] = field(default_factory=list)
    termination: TerminateRequest | None = None

    def ending(self, record: RunRecord) -> Ending | None:
        """The graceful end that is under way, if any. The learner carries it out."""
        terminating = self.termination and not self.termination.error
        return record.ending or (_TERMINATION if terminating else None)
