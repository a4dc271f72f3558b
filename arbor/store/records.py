"""What is stored. These are serialised by field name: a new field needs a default, and any other
change needs a migration."""

import time
from typing import Any, Literal

from msgspec import Struct, field

State = Literal["starting", "running", "succeeded", "failed", "cancelled"]
Method = Literal["supervised", "dpo"]
# Whether a run trains on posted groups, does as its client instructs, or works through a file.
Kind = Literal["grpo", "instructed", Method]


class Sample(Struct, frozen=True):
    """One completion, exactly as the trainer will see it."""

    prompt: list[int]
    completion: list[int]
    # What the logits were divided by for `logprobs`.
    temperature: float
    finish_reason: Literal["stop", "length"]
    # Both are None for text that was posted without having been sampled here.
    logprobs: list[float] | None = None
    policy_version: int | None = None
    greedy: bool = False


class Rollout(Struct, frozen=True):
    """One item of a group: the calls that earned a reward together."""

    samples: list[Sample]
    reward: float

    @property
    def length(self) -> int:
        return sum(len(sample.completion) for sample in self.samples)

    @property
    def truncated(self) -> bool:
        return any(sample.finish_reason == "length" for sample in self.samples)


class Group(Struct, frozen=True):
    rollouts: list[Rollout]
    # Why nothing can be learned from it, if so.
    skipped: str | None = None
    # What its client measured and posted with it.
    metrics: dict[str, float] = field(default_factory=dict)


class Checkpoint(Struct, frozen=True):
    step: int
    created_at: float
    metadata: dict[str, Any] = field(default_factory=dict)
    # Saved by `save_steps`, and so subject to `save_total_limit`.
    periodic: bool = False
    # Only there to be sampled while the run lives, and subject to `limits.snapshots`.
    snapshot: bool = False
    # Whether every user may read it.
    public: bool = False
    expires_at: float | None = None

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()


class Job(Struct, frozen=True):
    """What a fine-tuning job was asked for, beyond a run's options."""

    # As it was named, which may be a checkpoint.
    model: str
    training_file: str
    validation_file: str | None
    n_epochs: int
    batch_size: int
    learning_rate_multiplier: float
    # DPO's.
    beta: float | None = None
    # Arguments for `wandb.init`.
    wandb: dict[str, Any] | None = None
    # In one pass over the training file.
    examples: int = 0
    tokens: int = 0

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.examples // self.batch_size)

    @property
    def steps(self) -> int:
        return self.n_epochs * self.steps_per_epoch


class StepRecord(Struct, frozen=True):
    step: int
    # None for a step from before database format 3.
    finished_at: float | None
    metrics: dict[str, float]


class RunRecord(Struct, frozen=True):
    id: str
    model: str
    options: dict[str, Any]
    created_at: float
    # Which kind of client started the run. Only the API gives this a meaning.
    dialect: str
    kind: Kind = "grpo"
    job: Job | None = None
    # What that client wants kept with it.
    metadata: dict[str, Any] = field(default_factory=dict)
    # None on a server without keys.
    owner: str | None = None
    # The Idempotency-Key of the request that started it.
    retry_key: str | None = None
    # Which base weights it began with, and the ranks that its step size assumes. A replay needs both.
    revision: str | None = None
    ranks: int = 1
    # The steps behind the checkpoint that it resumes, which its schedule has used up.
    earlier_steps: int = 0
    state: State = "starting"
    # Whether it ever came to be running.
    started: bool = False
    ended_at: float | None = None
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    # What looks wrong in its latest steps. Unlike warnings, these go away again.
    symptoms: list[str] = field(default_factory=list)

    # All of a job's steps are closed from the start.
    step: int = 0
    policy_version: int = 0
    # The last version that changed the weights, and so has a folder. None while they are the base model's.
    weights_version: int | None = None
    # The step whose weights and optimizer are on disk. Recovery replays the steps after it.
    saved_step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    accepted: int = 0
    trained: int = 0
    skipped: int = 0
    # What the step that has not yet closed holds.
    open_groups: int = 0
    open_items: int = 0

    # The numbers of the last instruction that was accepted, and of the last that has its answer.
    instructed: int = 0
    answered: int = 0
    instructed_at: float | None = None
    # The state that it takes when the last has its answer.
    ending: State | None = None

    # Oldest first.
    checkpoints: dict[str, Checkpoint] = field(default_factory=dict)

    @property
    def live(self) -> bool:
        return self.state in ("starting", "running")

    @property
    def public_kind(self) -> str:
        return "tinker" if self.kind == "instructed" else self.kind

    @property
    def public_warnings(self) -> list[str]:
        return self.warnings + self.symptoms

    @property
    def keeps_weights(self) -> bool:
        if self.job:
            return self.live or self.state == "succeeded"
        # Tinker's SDK starts a run for each download, which would leave a copy behind.
        return self.live or self.step > 0 or self.kind != "instructed"

    @property
    def is_model(self) -> bool:
        """Whether its id can be sampled. A job publishes only its last step."""
        return self.state == "succeeded" if self.job else self.started

    @property
    def behind(self) -> bool:
        """Whether accepted work waits for the trainer."""
        return self.live if self.job else self.policy_version < self.step or self.answered < self.instructed

    @property
    def unsaved_steps(self) -> range:
        """Those that a replay must take again."""
        return range((self.saved_step or 0) + 1, self.policy_version + 1)

    @property
    def listed_checkpoints(self) -> dict[str, Checkpoint]:
        return {
            name: saved for name, saved in self.checkpoints.items() if not (saved.snapshot or saved.expired)
        }

    @property
    def queued(self) -> int:
        return self.accepted - self.trained - self.skipped

    def visible_to(self, user: str | None) -> bool:
        return user in (None, self.owner)
