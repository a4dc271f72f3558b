"""What is stored of every run. Each kind of run adds its own part, in `runs/<kind>/record.py`.

Records are stored by field name. A new field needs a default, and any other change needs a migration.
"""

import time
from collections.abc import Callable
from typing import Any, ClassVar, Literal

from msgspec import Struct, field

from arbor.config.basics import Quantization
from arbor.config.run import ALL_OPTIONS, RunOptions, Source
from arbor.protocol.changes import Change, Verdict
from arbor.protocol.evaluations import BestEvaluation
from arbor.protocol.run_state import PublicState

State = Literal["starting", "running", "succeeded", "failed", "cancelled"]
# What started a run: Arbor's own client, plain HTTP requests, or another project's client.
ClientKind = Literal["arbor", "http", "dspy-2.6", "arbor-ai", "tinker", "loops"]


class Checkpoint(Struct, frozen=True):
    step: int
    created_at: float
    metadata: dict[str, Any] = field(default_factory=dict)
    # Whether `save_steps` saved the checkpoint, which `save_total_limit` may then delete.
    periodic: bool = False
    # Whether the checkpoint was saved only for an SDK's sampling client. It then expires, and is not listed.
    snapshot: bool = False
    # Whether every user may read the checkpoint.
    public: bool = False
    expires_at: float | None = None
    # A Tinker run's count of optimizer steps. It differs from `step`, which also counts checkpoint loads.
    optimizer_steps: int | None = None

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()


class StepRecord(Struct, frozen=True):
    step: int
    # When the step was published, or None if that was not recorded.
    finished_at: float | None
    metrics: dict[str, float]


class Parent(Struct, frozen=True):
    """The checkpoint of another run that a run began from."""

    job_id: str
    checkpoint: str
    step: int


class Teacher(Struct, frozen=True):
    """Where a run's teacher is, and what the run must know of it without reading it."""

    context_length: int
    embeddings: int
    # For planning memory: the teacher's adapter parameters, and its model's unless that is the run's own.
    # Parameters in 4 bits count as the 16-bit ones that take as much memory.
    adapter_parameters: int
    parameters: int
    layer_activations: int
    # Which of the teacher's parts, `model` and `adapter`, are copied into the run's folder.
    copies: list[str] = field(default_factory=list)
    # The name of the teacher's model, unless that is the run's own base model or is copied.
    model: str | None = None
    revision: str | None = None
    quantization: Quantization | None = None


class KeptHelper(Struct, frozen=True):
    name: str
    # The revision of the helper's model or, for an adapter, of its base model.
    revision: str
    # The name of the helper's copy among the run's own files, if it has one.
    copy: str | None = None
    # The name of its model, which differs from `name` if that is an alias.
    model: str | None = None


class GroupCounts(Struct, frozen=True):
    accepted: int = 0
    queued: int = 0
    trained: int = 0
    skipped: int = 0


class Ending(Struct, frozen=True):
    """A graceful end: the run takes no more work, finishes what it has accepted, and ends in `state`."""

    state: State
    saves_final_checkpoint: bool
    client_error: str | None = None


class RunRecord(Struct, frozen=True, kw_only=True):
    """What is stored of any run. Each kind of run subclasses it, and overrides the members that differ."""

    # Whether a new run waits in a queue for devices, as a job does, rather than fail its caller.
    queues_to_start: ClassVar[bool] = False
    # Whether a run that starts from this run's checkpoint takes over its optimizer and schedule.
    resumable: ClassVar[bool] = True
    # Whether the run's checkpoints can be named by `tinker://` paths.
    has_tinker_paths: ClassVar[bool] = False
    # Words that complete the message "run ID ..." for a run that has succeeded.
    success_wording: ClassVar[str] = "was terminated"
    # Words that complete the message "it ended because ..." for a run that has succeeded.
    success_reason: ClassVar[str] = "its client finished, and terminated it"
    # The run options that have an effect on this kind of run.
    option_names: ClassVar[frozenset[str]] = ALL_OPTIONS

    # A key of `KINDS` in runs/kinds.py.
    kind: str
    id: str
    model: str
    options: dict[str, Any]
    created_at: float
    client_kind: ClientKind
    # The client's own notes, which are kept with the run.
    metadata: dict[str, Any] = field(default_factory=dict)
    # The client's `metadata` as of the last trained group. A run resumed from a checkpoint inherits it.
    trained_metadata: dict[str, Any] = field(default_factory=dict)
    # The client's name for the run, by which a later script resumes it. Unique among its owner's runs.
    name: str | None = None
    # The model as the client named it, which may be a checkpoint.
    started_from: str | None = None
    parent: Parent | None = None
    # The fingerprint of the checkpoint or adapter that the run began from. None for a plain base model.
    starting_fingerprint: str | None = None
    # The options that the request gave, and where each value in `options` came from, unless it is a default.
    asked: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, Source] = field(default_factory=dict)
    # The settings of the client's own loop, such as its group size and its rewards' weights.
    loop_options: dict[str, Any] = field(default_factory=dict)
    # The rate that Arbor would choose for this model and adapter. None if the run was stored without it.
    default_learning_rate: float | None = None
    # How `options` and the weights were changed along the way, oldest first.
    changes: list[Change] = field(default_factory=list)
    # The values that the memory planner chose for options when the run last acquired its devices.
    planned: dict[str, Any] = field(default_factory=dict)
    # The text of a template that takes the place of the base model's own.
    chat_template: str | None = None
    teacher: Teacher | None = None
    helpers: list[KeptHelper] = field(default_factory=list)
    # The user who started the run, or None on a server without keys.
    owner: str | None = None
    # The Idempotency-Key of the request that started the run.
    retry_key: str | None = None
    # The base model's commit or fingerprint, and the trainer's ranks. A replay needs both unchanged.
    revision: str | None = None
    ranks: int = 1
    # The steps trained before the checkpoint that this run resumed. The learning rate schedule counts them.
    earlier_steps: int = 0
    state: State = "starting"
    # Whether the state has ever been `running`.
    started: bool = False
    ended_at: float | None = None
    error: str | None = None
    # Whether a client that sends heartbeats holds the run, and has not let it go.
    is_held: bool = False
    # The error or kill that stopped the client's script, if any did.
    client_error: str | None = None
    warnings: list[str] = field(default_factory=list)

    # `step` is the last training step that has all its data; `policy_version`, the last trained and served.
    step: int = 0
    policy_version: int = 0
    # The last version that changed the weights, and so has a folder. None until the weights first change.
    weights_version: int | None = None
    # The step whose weights and optimizer are on disk. Recovery replays the steps after it.
    saved_step: int | None = None
    # The last step that the client has found healthy, to which the run can be rolled back. None: it cannot.
    good_step: int | None = None
    # While `saved_step` is beyond `good_step`, the earlier saved state that a rollback would replay from.
    # 0 may also stand for the untrained policy, which needs no folder.
    fallback_step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    best_evaluation: BestEvaluation | None = None
    verdict: Verdict | None = None

    # The run's checkpoints by name, oldest first.
    checkpoints: dict[str, Checkpoint] = field(default_factory=dict)

    @property
    def live(self) -> bool:
        return self.state in ("starting", "running")

    @property
    def public_state(self) -> PublicState:
        """The run's state for users, as far as the record tells. A live run's phase refines it."""
        if self.state == "starting" and self.queues_to_start:
            return "queued"
        return "interrupted" if self.client_error and not self.error else self.state

    @property
    def public_error(self) -> str | None:
        return f"its script stopped: {self.client_error}" if self.live and self.client_error else self.error

    @property
    def end_reason(self) -> str | None:
        if self.live:
            return None
        if self.error:
            return f"it failed: {self.error.splitlines()[0]}"
        if self.client_error:
            return f"its client stopped on an error: {self.client_error}"
        return self.success_reason if self.state == "succeeded" else "it was cancelled"

    @property
    def options_in_effect(self) -> dict[str, Any]:
        values = RunOptions.parse(self.options).in_full() | self.planned
        return {name: value for name, value in values.items() if name in self.option_names}

    def options_at(self, step: int) -> RunOptions:
        """The options under which a step is trained, or was."""
        values = dict(self.options)
        for change in reversed(self.changes):
            if change.step >= step:
                values |= {name: old for name, (old, _) in change.options.items() if name in ALL_OPTIONS}
        return RunOptions.parse(values)

    @property
    def option_sources(self) -> dict[str, Source]:
        planned = {name for name in self.planned if self.options.get(name) is None}
        return {
            name: "planner" if name in planned else self.sources.get(name, "default")
            for name in self.options_in_effect
        }

    @property
    def options_to_resume(self) -> dict[str, Any]:
        """The options that a checkpoint hands on. The chat template is not among them, but in its files."""
        names = self.option_names - {"suffix", "resume", "chat_template", "profile_steps"}
        return RunOptions.parse(self.options).model_dump(include=set(names))

    def holds_name(self, name: str | None) -> bool:
        """Whether the run has this name. A run that ended before its first step has freed its name."""
        return self.name == name and (self.live or self.step > 0)

    @property
    def work_accepted(self) -> int:
        """A count that rises as the run accepts work, and that `work_done` catches up with."""
        return self.step

    @property
    def work_done(self) -> int:
        return self.policy_version

    @property
    def has_backlog(self) -> bool:
        return self.work_done < self.work_accepted

    @property
    def ending(self) -> Ending | None:
        """How the run will end once its accepted work is done, if that is settled. It survives a restart."""
        return None

    @property
    def needs_trainer(self) -> bool:
        return self.live and (self.has_backlog or self.ending is not None)

    @property
    def unsaved_steps(self) -> range:
        """The steps trained since the last saved state, which crash recovery must train again."""
        return range((self.saved_step or 0) + 1, self.policy_version + 1)

    @property
    def oldest_saved_step(self) -> int:
        """The step after which the run's groups are needed for a replay."""
        return (self.saved_step if self.fallback_step is None else self.fallback_step) or 0

    @property
    def reads_hints_with_its_checkpoint(self) -> bool:
        """Whether the teacher for hinted prompts is the resumed checkpoint, not the reference model."""
        return False

    @property
    def keeps_weights(self) -> bool:
        """Whether the folder of the last published version stays on disk."""
        return True

    @property
    def is_model(self) -> bool:
        """Whether the run's id is listed as a model."""
        return self.started

    def require_weights(self) -> None:
        """Raises if the run's id cannot be sampled for a reason that is particular to its kind."""

    def require_client_control(self) -> None:
        """Raises if clients cannot feed, flush, checkpoint or terminate the run."""

    @property
    def public_warnings(self) -> list[str]:
        return self.warnings

    @property
    def group_counts(self) -> GroupCounts:
        return GroupCounts()

    @property
    def pass_score(self) -> float:
        """The reward with which a rollout solves its task."""
        return 1

    @property
    def groups_in_open_step(self) -> int:
        """How many groups have been collected so far for the next training step."""
        return 0

    @property
    def wandb_arguments(self) -> dict[str, Any]:
        """Arguments for `wandb.init` that override Arbor's own."""
        return {}

    @property
    def listed_checkpoints(self) -> dict[str, Checkpoint]:
        return {
            name: saved for name, saved in self.checkpoints.items() if not (saved.snapshot or saved.expired)
        }

    def visible_to(self, user: str | None) -> bool:
        return user in (None, self.owner)


# Reads a stored record as the type of its kind.
DecodeRecord = Callable[[bytes], RunRecord]
