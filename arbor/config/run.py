"""The options of a run. Those that TRL has keep its names and meanings."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    field_validator,
    model_validator,
)

from arbor.config.section import Section, without_nulls

PositiveInt = Annotated[int, Field(ge=1, lt=2**31)]
NonNegativeInt = Annotated[int, Field(ge=0, lt=2**31)]
Fraction = Annotated[float, Field(ge=0, lt=1)]

# Far beyond any real score, and low enough for sums of squares to stay finite.
MAX_REWARD = 1e15
MAX_NAMED_REWARDS = 64
Reward = Annotated[float, Field(ge=-MAX_REWARD, le=MAX_REWARD, allow_inf_nan=False)]
RewardName = Annotated[str, Field(min_length=1, max_length=100)]

# The keys of `LOSS_TYPES` in algorithms/losses.py, and of `ESTIMATORS` in algorithms/advantages.py.
LossTypeName = Literal["grpo", "dapo", "dr_grpo", "bnpo", "cispo"]
EstimatorName = Literal["group", "running"]

_BATCH_OPTIONS = {"per_device_train_batch_size", "gradient_accumulation_steps"}


class LoraOptions(Section):
    r: Annotated[int, Field(ge=1, le=1024)] = 16
    lora_alpha: PositiveFloat = 64
    lora_dropout: Fraction = 0
    use_rslora: bool = False
    target_modules: Literal["all-linear"] | Annotated[list[str], Field(min_length=1)] = "all-linear"


class RunOptions(Section):
    # What trains
    lora: bool | None = None
    lora_config: LoraOptions | None = None
    bf16: bool | None = None
    fp32_head: bool = False
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 42
    suffix: Annotated[str, Field(max_length=64)] = ""
    chat_template: Annotated[str, Field(min_length=1, max_length=2**16)] | None = None

    # Checkpoints
    resume: bool = True
    save_steps: PositiveInt | None = None
    save_total_limit: PositiveInt | None = None

    # When a step closes
    groups_per_step: PositiveInt | None = None
    max_replaced_groups: NonNegativeInt = 0
    per_device_train_batch_size: PositiveInt = 8
    gradient_accumulation_steps: PositiveInt = 1
    generation_batch_size: PositiveInt | None = None
    num_generations: PositiveInt | None = None
    num_iterations: Annotated[int, Field(ge=1, le=100)] = 1
    max_staleness: NonNegativeInt | None = None
    max_sample_age: NonNegativeInt | None = None

    # The loss
    loss_type: LossTypeName = "dapo"
    importance_sampling_level: Literal["token", "sequence"] = "token"
    epsilon: NonNegativeFloat = 0.2
    epsilon_high: NonNegativeFloat | None = None
    beta: NonNegativeFloat = 0

    # Advantages
    baseline: EstimatorName = "group"
    scale_rewards: Literal["group", "batch", "none"] = "group"
    discount: Annotated[float, Field(ge=0, le=1)] = 0.95
    reward_weights: Annotated[dict[RewardName, Reward], Field(max_length=MAX_NAMED_REWARDS)] = Field(
        default_factory=dict
    )
    teacher: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    teacher_weight: Annotated[float, Field(ge=0, le=1e6)] = 1
    mask_truncated_completions: bool = False
    soft_completion_penalty_length: NonNegativeInt | None = None

    # The optimizer
    learning_rate: NonNegativeFloat = 1e-6
    lr_scheduler_type: Literal["constant", "constant_with_warmup", "linear", "cosine"] = (
        "constant_with_warmup"
    )
    warmup_steps: NonNegativeInt = 0
    max_steps: PositiveInt | None = None
    max_grad_norm: NonNegativeFloat = 1
    weight_decay: NonNegativeFloat = 0
    adam_beta1: Fraction = 0.9
    adam_beta2: Fraction = 0.999
    adam_epsilon: PositiveFloat = 1e-8

    # Sampling, for requests that do not set these
    temperature: Annotated[float, Field(ge=0, le=100)] = 1
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    top_k: Annotated[int, Field(ge=-1, lt=2**30)] = -1
    repetition_penalty: Annotated[float, Field(ge=0.01, le=2)] = 1

    # Lengths and memory
    max_context_length: PositiveInt | None = Field(
        default=None, validation_alias=AliasChoices("max_context_length", "max_seq_len")
    )
    max_prompt_length: PositiveInt | None = None
    max_completion_length: PositiveInt | None = None
    # The planner chooses these two where they are unset.
    gradient_checkpointing: bool | None = None
    micro_batch_tokens: PositiveInt | None = None

    # Trackers
    report_to: Annotated[
        list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
    ] = Field(default_factory=list)
    logging_steps: float = 1
    log_completions: bool = False
    profile_steps: Annotated[list[PositiveInt], Field(max_length=100)] = Field(default_factory=list)

    @field_validator("scale_rewards", mode="before")
    @classmethod
    def _read_booleans_as_trl_does(cls, value: Any) -> Any:
        return ("group" if value else "none") if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _check_length_penalty(self) -> Self:
        soft, hard = self.soft_completion_penalty_length, self.max_completion_length
        if soft is not None and (hard is None or hard <= soft):
            raise ValueError("soft_completion_penalty_length needs a larger max_completion_length")
        return self

    @property
    def adapter(self) -> LoraOptions | None:
        """The adapter to train, or None for the full weights."""
        return self.lora_config or (LoraOptions() if self.lora else None)

    @property
    def has_teacher(self) -> bool:
        return bool(self.teacher and self.teacher_weight)

    @property
    def steps_per_log(self) -> int:
        """As in transformers, `logging_steps` below 1 is a share of `max_steps`."""
        return max(1, math.ceil(self.logging_steps * (self.max_steps or 0 if self.logging_steps < 1 else 1)))

    def context_within(self, context_length: int) -> int:
        """The most tokens that a sequence may have, on a model of this context length."""
        return min(context_length, self.max_context_length or context_length)

    def overridden_by(self, values: Mapping[str, Any]) -> "RunOptions":
        """These options as the defaults for what a client asked for."""
        asked = without_nulls(values)
        defaults = self.model_dump(exclude_unset=True)
        if asked.get("lora") is False:
            defaults.pop("lora_config", None)
        if "max_seq_len" in asked:
            defaults.pop("max_context_length", None)
        return RunOptions.parse(defaults | asked)

    @staticmethod
    def named_in(values: Mapping[str, Any]) -> frozenset[str]:
        return frozenset({"max_seq_len": "max_context_length"}.get(key, key) for key in without_nulls(values))

    def resuming(self, saved: Mapping[str, Any], asked: frozenset[str]) -> "RunOptions":
        """With a checkpoint's options in the place of all but those that were asked for."""
        own = self.model_dump(exclude_unset=True)
        kept = {name: value for name, value in saved.items() if name not in asked}
        defaults = RunOptions().model_dump()
        # What equals the default stays unset, since `warnings` goes by what was set.
        unset = {name for name, value in kept.items() if name in defaults and value == defaults[name]}
        return RunOptions.parse({name: value for name, value in (own | kept).items() if name not in unset})

    def warnings(self) -> list[str]:
        """What these options ask for that will not happen, or is probably a mistake."""
        found = []
        if self.adapter and self.adapter.lora_dropout:
            found.append("lora_dropout is not applied: the trainer must score tokens as the sampler did")
        if self.lora is False and self.lora_config:
            found.append("lora is false but lora_config is given, so an adapter is trained")
        if self.lr_scheduler_type in ("linear", "cosine") and self.max_steps is None:
            found.append(
                f"lr_scheduler_type {self.lr_scheduler_type} needs max_steps; the rate will not decay"
            )
        if self.lr_scheduler_type == "constant" and self.warmup_steps:
            found.append(
                "warmup_steps has no effect with lr_scheduler_type constant; use constant_with_warmup"
            )
        if self.loss_type == "cispo" and self.epsilon_high is not None and self.epsilon_high < 1:
            found.append(
                "cispo reads epsilon_high as the cap on the ratio itself; below 1 it caps every token"
            )
        if self.loss_type == "cispo" and self.epsilon != 0.2:
            found.append("epsilon has no effect with cispo, which only caps the ratio at epsilon_high")
        if (
            self.baseline == "running"
            and "scale_rewards" in self.model_fields_set
            and self.scale_rewards != "none"
        ):
            found.append("scale_rewards has no effect with the running baseline, which does not scale")
        if self.groups_per_step and not self.generation_batch_size and self.model_fields_set & _BATCH_OPTIONS:
            found.append("groups_per_step sets the size of a step, so the batch size options have no effect")
        if self.save_total_limit and not self.save_steps:
            found.append("save_total_limit has no effect without save_steps: named checkpoints always stay")
        if set(self.report_to) - {"wandb", "none"}:
            found.append("report_to has no effect for any tracker but wandb")
        if "wandb" not in self.report_to:
            asked = {"logging_steps": self.logging_steps != 1, "log_completions": self.log_completions}
            found += [f"{name} has no effect without report_to: wandb" for name in asked if asked[name]]
        return found


ALL_OPTIONS = frozenset(RunOptions.model_fields)
