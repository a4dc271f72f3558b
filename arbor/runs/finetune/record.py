"""The fields that a fine-tuning job adds to a run's stored record. They are fixed when the job is created."""

from typing import Any, ClassVar, Literal

from msgspec import Struct

from arbor.algorithms.finetuning import Dpo, Objective, Sft
from arbor.errors import InvalidInput, ModelNotFound
from arbor.store.records import Ending, RunRecord

Method = Literal["supervised", "dpo"]

# The options that a job takes from the server's `training.defaults`, whose other options are for GRPO.
SHARED_OPTIONS = {
    *("lora", "lora_config", "quantization", "bf16", "seed", "report_to", "logging_steps", "profile_steps"),
    *("max_context_length", "gradient_checkpointing", "micro_batch_tokens"),
}
JOB_OPTIONS = SHARED_OPTIONS | {
    *("suffix", "save_steps", "save_total_limit", "learning_rate", "lr_scheduler_type", "warmup_steps"),
    *("max_grad_norm", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon", "chat_template"),
    "router_aux_loss_coef",
}


class Job(Struct, frozen=True):
    """What a job was asked for, beyond a run's options."""

    # The model as the client named it, which may be a checkpoint.
    model: str
    training_file: str
    validation_file: str | None
    n_epochs: int
    batch_size: int
    learning_rate_multiplier: float
    # DPO's beta, or None in a supervised job.
    dpo_beta: float | None = None
    # Arguments for `wandb.init`.
    wandb: dict[str, Any] | None = None
    # The size of one epoch: its examples, and its tokens that carry loss.
    examples: int = 0
    tokens: int = 0

    @property
    def objective(self) -> Objective:
        return Sft() if self.dpo_beta is None else Dpo(self.dpo_beta)

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.examples // self.batch_size)

    @property
    def steps(self) -> int:
        return self.n_epochs * self.steps_per_epoch


class JobRecord(RunRecord, frozen=True, kw_only=True):
    """What is stored of a fine-tuning job. Its steps are known up front; only final weights are served."""

    queues_to_start: ClassVar[bool] = True
    # A later run does not resume a job's optimizer, whose state came from another loss.
    resumable: ClassVar[bool] = False
    success_wording: ClassVar[str] = "succeeded"
    success_reason: ClassVar[str] = "all its steps were trained"
    option_names: ClassVar[frozenset[str]] = frozenset({*JOB_OPTIONS, "max_steps"})

    kind: Method
    job: Job

    @property
    def ending(self) -> Ending:
        return Ending("succeeded", saves_final_checkpoint=True)

    @property
    def options_in_effect(self) -> dict[str, Any]:
        job = self.job
        beta = {} if job.dpo_beta is None else {"beta": job.dpo_beta}
        return super().options_in_effect | {"n_epochs": job.n_epochs, "batch_size": job.batch_size} | beta

    @property
    def keeps_weights(self) -> bool:
        return self.live or self.state == "succeeded"

    @property
    def is_model(self) -> bool:
        return self.state == "succeeded"

    def require_weights(self) -> None:
        if not self.is_model:
            raise ModelNotFound(
                f"the job {self.id} has not succeeded, so only its checkpoints can be sampled"
            )

    def require_client_control(self) -> None:
        raise InvalidInput(f"run {self.id} is a fine-tuning job, which can only be watched or cancelled")

    @property
    def wandb_arguments(self) -> dict[str, Any]:
        return self.job.wandb or {}
