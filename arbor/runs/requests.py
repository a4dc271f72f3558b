"""What callers want of a run beyond its record. None of it is stored: after a crash, they ask again."""

from dataclasses import dataclass, field
from typing import Any

from arbor.errors import ArborError


@dataclass(eq=False, kw_only=True)
class Request:
    """Its caller waits for `done`. An `error` is the caller's alone, and leaves the run alive."""

    done: bool = False
    error: ArborError | None = None


@dataclass(eq=False)
class CheckpointRequest(Request):
    name: str
    # The checkpoint is saved once this step has been trained.
    step: int
    metadata: dict[str, Any]


@dataclass(eq=False)
class TerminationRequest(Request):
    client_error: str | None


@dataclass
class Requests:
    checkpoints: list[CheckpointRequest] = field(default_factory=list)
    termination: TerminationRequest | None = None
