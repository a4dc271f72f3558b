"""The checkpoints, rollbacks and ending that callers wait for. After a crash, the callers ask again."""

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


@dataclass(eq=False, kw_only=True)
class RebuildRequest(Request):
    """Replay a run up to its good step, and go on from there at `rate`."""

    rate: float
    # Whether the steps after the good one are trained again, at `rate`. Otherwise they are undone.
    retrains: bool
    # With a name, the run stays as it is, and the rebuilt weights are only saved for sampling.
    snapshot: str | None = None
    # The client's reason, which begins the change's text.
    reason: str = ""


@dataclass
class Requests:
    rebuild: RebuildRequest | None = None
    checkpoints: list[CheckpointRequest] = field(default_factory=list)
    termination: TerminationRequest | None = None
