"""The status of a run that the API reports to users. docs/reference.md describes the fields."""

from dataclasses import dataclass
from typing import Any, Literal

PublicState = Literal[
    "starting", "queued", "running", "parked", "blocked", "interrupted", "succeeded", "failed", "cancelled"
]


@dataclass(frozen=True, kw_only=True)
class RunState:
    job_id: str
    name: str | None
    kind: str
    owner: str | None
    state: PublicState
    waiting_for: str | None
    error: str | None
    warnings: list[str]
    created_at: float
    ended_at: float | None
    end_reason: str | None
    base_model: str
    started_from: str
    parent: dict[str, Any] | None
    current_model: str
    options: dict[str, Any]
    option_sources: dict[str, str]
    loop_options: dict[str, Any]
    default_learning_rate: float | None
    changes: list[dict[str, Any]]
    max_staleness: int | None
    earlier_steps: int
    step: int
    policy_version: int
    metrics: dict[str, float]
    best_evaluation: dict[str, Any] | None
    verdict: dict[str, Any] | None
    groups: dict[str, int]
    open_groups: int
    metadata: dict[str, Any]
    checkpoints: dict[str, str]
    last_checkpoint: str | None
    disk_bytes: int
