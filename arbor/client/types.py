"""What the client returns."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class Sample:
    id: str
    text: str
    finish_reason: str
    policy_version: int


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """What became of a posted group. `exact` items are trained on the very tokens that were sampled."""

    group_id: str
    outcome: Literal["queued", "skipped", "duplicate"]
    reason: str | None
    exact: int
    retokenized: int
    # The rollouts that were left out for being older than the run's `max_sample_age`.
    stale: int = 0


@dataclass(frozen=True, kw_only=True)
class RunState:
    job_id: str
    kind: str
    state: Literal["starting", "running", "succeeded", "failed", "cancelled"]
    parked: bool
    base_model: str
    current_model: str
    step: int
    policy_version: int
    metrics: dict[str, float]
    groups: dict[str, int]
    checkpoints: dict[str, str]
    warnings: list[str]
    error: str | None
