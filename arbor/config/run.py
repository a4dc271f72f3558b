"""The options of a run. Those that TRL has keep its names and meanings."""

import math
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    field_validator,
    model_validator,
)

from arbor.config.basics import MAX_REWARD, Quantization
from arbor.config.section import ONE_OR_MORE, Settings

PositiveInt = Annotated[int, Field(ge=1, lt=2**31)]
NonNegativeInt = Annotated[int, Field(ge=0, lt=2**31)]
Fraction = Annotated[float, Field(ge=0, lt=1)]

MAX_NAMED_REWARDS = 64
Reward = Annotated[float, Field(ge=-MAX_REWARD, le=MAX_REWARD, allow_inf_nan=False)]
RewardName = Annotated[str, Field(min_length=1, max_length=100)]

# The keys of `LOSS_TYPES` in algorithms/losses.py, and of `ESTIMATORS` in algorithms/advantages.py.
LossTypeName = Literal["grpo", "dapo", "dr_grpo", "bnpo", "cispo"]
EstimatorName = Literal["group", "running"]

# Where a run option's value came from. "client" is a client's default, and "planner" is the memory planner.
# A learning rate may also come from a "rollback" after a collapse, or from a "trial" of rates.
Source = Literal["request", "checkpoint", "server", "client", "default", "planner", "rollback", "trial"]


class LearningRates(NamedTuple):
    """A training method's default learning rates. The adapter's is later scaled by alpha and model width."""

    full_weights: float
    adapter: float


GRPO_RATES = LearningRates(full_weights=1e-6, adapter=1e-4)


def _without_none(value: object) -> object:
    """A null leaves an option to weaker sources, so turning one off takes a word."""
    return None if value == "none" else value


ModelName = Annotated[str, Field(min_length=1, max_length=1024)]


class LoraOptions(Settings):
    r: Annotated[int, Field(ge=1, le=1024)] = 16
    """The rank."""
    lora_alpha: PositiveFloat = 64
    """The adapter's output is scaled by this over the rank."""
    lora_dropout: Fraction = 0
    """Accepted, and not applied."""
    use_rslora: bool = False
    """Scales by `lora_alpha` over the rank's square root instead."""
    target_modules: Literal["all-linear"] | Annotated[list[str], Field(min_length=1)] = "all-linear"
    """Linear layers' names, `experts`, `all-attention` or `all-mlp`. The default omits `lm_head`."""


class RunOptions(Settings):
    lora: bool | None = None
    """Trains an adapter. Without this or `lora_config`, the full weights train."""
    lora_config: LoraOptions | None = None
    """The shape of the adapter to train."""
    quantization: Annotated[Quantization | None, BeforeValidator(_without_none)] = None
    """`nf4` holds an adapter's base model in 4 bits. `none` overrides the server's default."""
    bf16: bool | None = None
    """Computes in bf16 or fp32, in place of the server's `dtype`. Trained weights are kept in fp32."""
    fp32_head: bool = False
    """Computes logits in fp32 in both the trainer and the workers. It rules out adapting `lm_head`."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 42
    """Seeds the adapter's initial weights. Sampling takes a seed with each request."""
    suffix: Annotated[str, Field(max_length=64)] = ""
    """A label in the run's id."""
    chat_template: Annotated[str, Field(min_length=1, max_length=2**16)] | None = None
    """A template in place of the model's own: the name of one of TRL's, or Jinja."""
    helpers: Annotated[list[ModelName], Field(max_length=4), ONE_OR_MORE] | None = None
    """The frozen models that episodes may call too. Unset, an adapter's base model."""

    resume: bool = True
    """Takes over the options, optimizer and schedule of a checkpoint that is given as the model."""
    save_steps: PositiveInt | None = None
    """Saves `checkpoint-<step>` at this interval of steps."""
    save_total_limit: PositiveInt | None = None
    """Keeps only this many of the latest periodic checkpoints. Named checkpoints stay."""

    groups_per_step: PositiveInt | None = None
    """Closes a step at this many groups. Without it, the batch size decides."""
    max_replaced_groups: NonNegativeInt = 0
    """Up to this many groups without a signal do not count towards a step's size."""
    per_device_train_batch_size: PositiveInt = 8
    """The batch size in rollouts, for each rank. It does not affect memory."""
    gradient_accumulation_steps: PositiveInt = 1
    """Multiplies the batch size."""
    generation_batch_size: PositiveInt | None = None
    """The rollouts in a step, which is then trained as several updates of the batch size."""
    num_generations: PositiveInt | None = None
    """The group size to expect. Another size trains too, with a warning."""
    num_iterations: Annotated[int, Field(ge=1, le=100)] = 1
    """Passes over a step's rollouts."""
    max_staleness: NonNegativeInt | None = None
    """Sampling waits while more closed steps than this are untrained. Unset: 1, or 0 on a shared device."""
    max_sample_age: NonNegativeInt | None = None
    """Leaves out rollouts that were sampled more than this many policy versions ago."""
    off_policy: bool = False
    """For logged replies: good ones count in full, and a bad one fades as the policy leaves it."""

    loss_type: LossTypeName = "dapo"
    """The loss, as TRL defines it."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """Whether the importance ratio is taken for each token or for the whole rollout."""
    epsilon: NonNegativeFloat = 0.2
    """The importance ratio is clipped below at 1 minus this."""
    epsilon_high: NonNegativeFloat | None = None
    """The upper margin of clipping, by default `epsilon`. For `cispo` it is the cap, by default 5."""
    beta: NonNegativeFloat = 0
    """The weight of the KL penalty towards the weights that training began from."""
    router_aux_loss_coef: NonNegativeFloat = 0
    """The weight of a mixture of experts' load-balancing loss. Full weights default to the model's own."""

    baseline: EstimatorName = "group"
    """What a reward is compared with: its group's mean, or a running mean of earlier rewards."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Divides advantages by the spread of the group's rewards, of the step's, or not at all."""
    discount: Annotated[float, Field(ge=0, le=1)] = 0.95
    """Discounts the rewards of a rollout's later calls when they are credited to an earlier call."""
    reward_weights: Annotated[dict[RewardName, Reward], Field(max_length=MAX_NAMED_REWARDS)] = Field(
        default_factory=dict
    )
    """The weights of named rewards. A name that is left out has weight 1."""
    teacher: ModelName | None = None
    """A model, adapter or checkpoint to distil."""
    teacher_weight: Annotated[float, Field(ge=0, le=1e6)] = 1
    """The weight of the advantages that come from a teacher or a hint."""
    mask_truncated_completions: bool = False
    """A rollout that a length limit cut off counts in its group's mean, and carries no loss."""
    soft_completion_penalty_length: NonNegativeInt | None = None
    """A positive reward fades to zero between this length and `max_completion_length`."""

    learning_rate: NonNegativeFloat = GRPO_RATES.full_weights
    """AdamW's rate. An adapter has another default, which follows its alpha and the model's width."""
    lr_scheduler_type: Literal["constant", "constant_with_warmup", "linear", "cosine"] = (
        "constant_with_warmup"
    )
    """The schedule of the learning rate, which counts steps."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises from 0."""
    max_steps: PositiveInt | None = None
    """The step at which `linear` and `cosine` reach zero. It never ends a run."""
    max_grad_norm: NonNegativeFloat = 1
    """Clips the gradient to this norm. 0 turns clipping off."""
    weight_decay: NonNegativeFloat = 0
    """AdamW's weight decay, which spares biases and norms."""
    adam_beta1: Fraction = 0.9
    """The decay of AdamW's mean of gradients."""
    adam_beta2: Fraction = 0.999
    """The decay of AdamW's mean of squared gradients."""
    adam_epsilon: PositiveFloat = 1e-8
    """Keeps AdamW's denominator above zero."""

    temperature: Annotated[float, Field(ge=0, le=100)] = 1
    """The temperature for requests that name none. If it is given, it also replaces an agent's."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    """Nucleus sampling for requests that name none. If it is given, it also replaces an agent's."""
    top_k: Annotated[int, Field(ge=-1, lt=2**30)] = -1
    """Top-k sampling, applied as `top_p` is. -1 turns it off."""
    repetition_penalty: Annotated[float, Field(ge=0.01, le=2)] = 1
    """The repetition penalty for requests that name none."""

    max_context_length: PositiveInt | None = Field(
        default=None, validation_alias=AliasChoices("max_context_length", "max_seq_len")
    )
    """The most tokens of a prompt and its completion. Unset, the model's context."""
    max_prompt_length: PositiveInt | None = None
    """A longer prompt is refused, never cut."""
    max_completion_length: PositiveInt | None = None
    """Caps sampling, and cuts posted text. `dr_grpo` divides by it, or by 512."""
    gradient_checkpointing: bool | None = None
    """Saves memory at the cost of a second forward pass. Unset, it covers as many layers as needed."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens whose activations are held at once. It never changes the gradient. Unset, it is planned."""

    report_to: Annotated[list[str], ONE_OR_MORE] = Field(default_factory=list)
    """`wandb` logs the run to Weights & Biases."""
    logging_steps: float = 1
    """Steps between entries in W&B. A value below 1 is a share of `max_steps`."""
    log_completions: bool = False
    """Logs rollouts' text to W&B too."""
    profile_steps: Annotated[list[PositiveInt], Field(max_length=100)] = Field(default_factory=list)
    """Steps to record with torch's profiler."""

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
    def needs_reference(self) -> bool:
        """Whether the trainer scores tokens under the weights that training began from."""
        return bool(self.beta or self.off_policy)

    @property
    def has_teacher(self) -> bool:
        return bool(self.teacher and self.teacher_weight)

    @property
    def decays(self) -> bool:
        return self.lr_scheduler_type in ("linear", "cosine")

    @property
    def steps_per_log(self) -> int:
        """As in transformers, `logging_steps` below 1 is a share of `max_steps`."""
        return max(1, math.ceil(self.logging_steps * (self.max_steps or 0 if self.logging_steps < 1 else 1)))

    def context_within(self, context_length: int) -> int:
        """The most tokens that a sequence may have, on a model of this context length."""
        return min(context_length, self.max_context_length or context_length)

    def in_full(self) -> dict[str, Any]:
        """The options as a dict, with both `lora` and `lora_config` filled in, whichever the user gave."""
        adapter = self.adapter
        return self.model_dump() | {"lora": bool(adapter), "lora_config": adapter and adapter.model_dump()}


ALL_OPTIONS = frozenset(RunOptions.model_fields)
