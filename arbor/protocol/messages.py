"""The messages between the server and the trainer: a few operations on a policy, and their results."""

from collections.abc import Sequence
from typing import Literal, Self

from msgspec import Struct, field

from arbor.config.basics import Quantization
from arbor.protocol.loans import Loan
from arbor.protocol.tokens import Floats, Ints, TokenChain


class Turn(Struct, frozen=True):
    """One prompt and the completion that followed it. Only the completion's positions are scored.

    Turns are stored by field name, so renaming a field needs a migration.
    """

    # The prompt's tokens, followed by the completion's.
    tokens: TokenChain
    prompt_length: int
    # The sampling temperature, by which the trainer also divides the logits.
    temperature: float = 1.0
    # Token ids to get logprobs for instead of the completion's: equally many per token position, flattened.
    targets: Ints | None = None
    # The text of the grammar that masked tokens in sampling, so that the trainer can mask the same tokens.
    grammar: TokenChain | None = None

    @classmethod
    def of(
        cls,
        prompt: Sequence[int],
        completion: Sequence[int],
        temperature: float = 1.0,
        grammar: str | None = None,
    ) -> Self:
        chain = TokenChain.of_text(grammar) if grammar else None
        return cls(TokenChain.of([*prompt, *completion]), len(prompt), temperature, grammar=chain)

    @property
    def prompt(self) -> Ints:
        return self.tokens.array()[: self.prompt_length]

    @property
    def completion(self) -> Ints:
        return self.tokens.array()[self.prompt_length :].copy()  # A slice would keep the prompt in memory.

    @property
    def completion_length(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def scored(self) -> Ints:
        return self.completion if self.targets is None else self.targets

    @property
    def scored_length(self) -> int:
        return self.completion_length if self.targets is None else len(self.targets)


class TrainingSequence(Struct):
    """One rollout or supervised example in a training batch, with its inputs to the loss.

    Each array has a value for each token that gets a logprob, over all turns, or one value for them all.
    """

    turns: list[Turn]
    # Each token's advantage. None stands for 0.
    advantages: Floats | None = None
    # Multiplies each token's loss. Averaging over the batch is folded in, so the trainer only ever sums.
    weight: float = 1.0
    # The inference engine's logprobs. Where NaN or None, the loss omits their importance-sampling correction.
    sampler_logprobs: Floats | None = None
    # The logprobs from before the step's first update. NaN or None stands for the current logprobs.
    old_logprobs: Floats | None = None
    reference_logprobs: Floats | None = None
    # Each token's weight in a sequence-level importance ratio, as in GSPO. None stands for 1.
    ratio_mask: Floats | None = None
    teacher_logprobs: Floats | None = None

    @property
    def length(self) -> int:
        return sum(turn.scored_length for turn in self.turns)


LossSettings = dict[str, float | str]


class Loss(Struct):
    """One of `LOSSES` in algorithms/losses.py, by name, with that function's keyword arguments."""

    name: str
    settings: LossSettings = field(default_factory=dict)
    # The weight of the KL divergence from the reference, which is added to any loss.
    kl_weight: float = 0.0
    # For distillation: each token's advantage gains this weight * (teacher's logprob - policy's logprob).
    teacher_weight: float = 0.0
    # Whether the sequences are another policy's, and so get `_tapered_correction` in algorithms/losses.py.
    off_policy: bool = False


class Adam(Struct):
    learning_rate: float
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    # The norm to which the gradient is clipped. 0 turns clipping off.
    max_grad_norm: float = 0.0
    # Scales the gradient before clipping, to average by a count that is known only after all backward passes.
    gradient_scale: float = 1.0


class Lora(Struct):
    rank: int
    alpha: float
    # The layers to adapt: names, `all-attention` or `all-mlp`. None means those two together.
    targets: list[str] | None = None
    rank_stabilised: bool = False
    # The folder of a saved adapter to take the layers and settings from, in place of the other fields.
    like: str | None = None


class TeacherFolders(Struct):
    # The folder of the teacher's model, or None if the teacher uses the trainer's own base model.
    model: str | None
    adapter: str | None
    # Whether to load the teacher model only at first use, for a run that may never need it.
    on_demand: bool = False
    quantization: Quantization | None = None


# Whose logprobs are wanted. The reference is the weights that training began from, which also stand in for
# the teacher of a policy that has none.
Scorer = Literal["policy", "reference", "teacher"]


class _Operation(Struct, tag=True):
    policy: str


class UseBase(_Operation):
    """Say how the ranks get the frozen base model. It comes once, before the first policy is made."""

    quantization: Quantization | None
    # For each rank, the weights of the worker on its device. Without these, a rank reads its own.
    loans: list[Loan]


class Create(_Operation):
    """Make a policy in the trainer: a LoRA adapter, or full weights if `lora` is None."""

    lora: Lora | None
    seed: int
    micro_batch_tokens: int
    gradient_checkpointing: bool = False
    teacher: TeacherFolders | None = None
    fp32_head: bool = False
    # How many tokens' activations fit in memory without gradient checkpointing. 0 means `micro_batch_tokens`.
    held_tokens: int = 0
    # Whether a prompt prefix's activations are kept for later micro-batches, rather than recomputed in each.
    holds_prefixes: bool = True
    # The share of a token's activation memory that is freed by checkpointing all layers.
    saved_by_checkpointing: float = 0.75
    # Python's fixed time for one forward pass, as the number of tokens that the device computes meanwhile.
    overhead_tokens: int = 0
    # Activation memory with optimised kernels, as a share of that without. Shrinks the budget if they fail.
    memory_of_fast_paths: float = 1.0
    # A micro-batch with more tokens is cut into parts. 0 means a multiple of `micro_batch_tokens`.
    longest_pass: int = 0
    # How many tokens of such parts keep their keys and values on the device, rather than in main memory.
    tokens_on_device: int | None = None


class Forward(_Operation):
    """Compute logprobs, and any loss, for the batch that arrives on the data socket, without gradients."""

    scorer: Scorer = "policy"
    loss: Loss | None = None
    # Whether to also total the routing of tokens to experts in an MoE model, for its load-balancing loss.
    sums_routing: bool = False


class ForwardBackward(_Operation):
    """Compute the loss on the batch from the data socket, and add to the policy's accumulated gradient."""

    loss: Loss
    # For each MoE expert, the load-balancing loss's derivative by its router probability, at any token.
    expert_costs: list[float] | None = None


class Continue(_Operation):
    """Resume work on a batch that the trainer paused so that other policies could have a turn."""


class OptimizerStep(_Operation):
    """Apply the accumulated gradient, and clear it."""

    adam: Adam


class Publish(_Operation):
    """Write the policy's current weights for the workers to load, over any earlier ones in the folder."""

    folder: str


class Save(_Operation):
    """Write a checkpoint: exact weights, tokenizer and perhaps the optimizer."""

    folder: str
    optimizer: bool = True


class Load(_Operation):
    """Load a checkpoint. If it has no optimizer state, training starts afresh from its weights."""

    folder: str


class StartProfile(_Operation):
    """Record the policy's operations with torch's profiler, unless a recording is under way."""


class WriteProfile(_Operation):
    """Stop profiling the policy, and have each rank write its trace to the folder."""

    folder: str


class Vacate(_Operation):
    """Abandon any batch that the policy has paused, and answer once the device memory it used is free."""


class Drop(_Operation):
    """Remove the policy from the trainer, and free its memory."""


Operation = (
    UseBase
    | Create
    | Forward
    | ForwardBackward
    | Continue
    | OptimizerStep
    | Publish
    | Save
    | Load
    | StartProfile
    | WriteProfile
    | Vacate
    | Drop
)


class Command(Struct):
    id: int
    operation: Operation


class Result(Struct):
    """One rank's part of an operation's result. Ranks score different sequences, and their sums add up."""

    # The logprobs of each sequence that was scored, keyed by the sequence's index in its batch.
    logprobs: dict[int, Floats] = field(default_factory=dict)
    sums: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # Whether the batch was paused to let other policies run. The server sends `Continue` to get the rest.
    unfinished: bool = False

    def in_order(self) -> list[Floats]:
        """Each sequence's logprobs in the batch's order. Call this only after merging all ranks' results."""
        return [self.logprobs[index] for index in range(len(self.logprobs))]


class Failure(Struct):
    message: str
    callers_fault: bool


class Status(Struct):
    """A rank's answer to a command. Each rank answers each command once."""

    command_id: int
    result: Result
    failure: Failure | None = None
    # Which rank answered, and when it began and ended the work, for the server's traces.
    rank: int = 0
    began: float = 0
    ended: float = 0


# The `command_id` of the status by which a rank reports that it has started.
READY = 0
