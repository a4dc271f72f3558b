"""The checkpoints and termination that a run's callers wait for. After a crash, the callers ask again."""

from dataclasses import dataclass, field
from typing import Any

from arbor.errors import ArborError


@dataclass(eq=False, kw_only=True)
class Request:
    """Something asked of a run. The caller waits for `done`; an `error` fails the request, not the run."""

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
