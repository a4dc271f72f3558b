"""The messages between the server and the trainer: a few operations on a policy, and their results."""

from collections.abc import Sequence
from typing import Literal, Self

from msgspec import Struct, field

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
    # Tokens to score in place of the completion's own: equally many for each position, in order.
    targets: Ints | None = None
    # The grammar that restricted sampling, and so restricts the trainer's softmax. Turns share the chain.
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
        return self.tokens.array()[self.prompt_length :].copy()  # A view would keep the prompt in memory.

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
    """A rollout or an example, as the loss sees it.

    Each array has a value for each scored token of all the turns, or a single value that stands for all.
    """

    turns: list[Turn]
    # Each token's advantage. None stands for 0.
    advantages: Floats | None = None
    # Multiplies each token's loss. It includes the loss's divisor, so the trainer only ever sums.
    weight: float = 1.0
    # The logprobs from sampling. Where they are NaN or None, the loss makes no correction for the sampler.
    sampler_logprobs: Floats | None = None
    # The logprobs from before the step's first update. NaN or None stands for the current logprobs.
    old_logprobs: Floats | None = None
    reference_logprobs: Floats | None = None
    # Each token's weight in the sequence's importance ratio. None stands for 1.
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
    # A token's advantage gains this weight times the teacher's logprob less the policy's.
    teacher_weight: float = 0.0


class Adam(Struct):
    learning_rate: float
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    # The norm to which the gradient is clipped. 0 turns clipping off.
    max_grad_norm: float = 0.0
    # Multiplies the gradient before clipping, for a divisor that is known only after the step's last pass.
    gradient_scale: float = 1.0


class Lora(Struct):
    rank: int
    alpha: float
    # The layers to adapt: names, `all-attention` or `all-mlp`. None means all linear layers but the head.
    targets: list[str] | None = None
    rank_stabilised: bool = False
    # The folder of a saved adapter to take the layers and settings from, in place of the other fields.
    like: str | None = None


class TeacherFolders(Struct):
    # The folder of the teacher's model, or None if the teacher uses the trainer's own base model.
    model: str | None
    adapter: str | None
    # Whether to load the teacher only at first use, since one that only reads hints may never be needed.
    on_demand: bool = False


# Whose logprobs are wanted. The reference is the weights that training began from, which also stand in for
# the teacher of a policy that has none.
Scorer = Literal["policy", "reference", "teacher"]


class _Operation(Struct, tag=True):
    policy: str


class Create(_Operation):
    """Make a policy in the trainer: a LoRA adapter, or full weights if `lora` is None."""

    lora: Lora | None
    seed: int
    micro_batch_tokens: int
    gradient_checkpointing: bool = False
    teacher: TeacherFolders | None = None
    fp32_head: bool = False
    # How many tokens' activations fit in memory. Beyond that, layers are checkpointed. 0 stands for
    # `micro_batch_tokens`.
    held_tokens: int = 0
    # Whether shared prefixes are kept between micro-batches, rather than computed again in each.
    holds_prefixes: bool = True
    # The share of a token's activation memory that is freed by checkpointing all layers.
    saved_by_checkpointing: float = 0.75
    # Python's fixed time for one forward pass, as the number of tokens that the device computes meanwhile.
    overhead_tokens: int = 0
    # Activation memory with fast paths, as a share of that without. `held_tokens` assumes they work.
    memory_of_fast_paths: float = 1.0


class Forward(_Operation):
    """Compute logprobs, and any loss, for the batch that arrives on the data socket, without gradients."""

    scorer: Scorer = "policy"
    loss: Loss | None = None
    # Whether to also sum where a mixture's routers send the tokens, for the load-balancing loss.
    sums_routing: bool = False


class ForwardBackward(_Operation):
    """Compute the loss on the batch from the data socket, and add to the policy's accumulated gradient."""

    loss: Loss
    # The load-balancing loss's derivative by each expert's router probability, at any token and layer.
    expert_costs: list[float] | None = None


class Continue(_Operation):
    """Resume the policy's paused pass over a batch, for one more slice of the trainer's time."""


class OptimizerStep(_Operation):
    """Apply the accumulated gradient, and clear it."""

    adam: Adam


class Publish(_Operation):
    """Write what a worker needs to sample from the policy."""

    folder: str


class Save(_Operation):
    """Write a checkpoint: exact weights, tokenizer and perhaps the optimizer."""

    folder: str
    optimizer: bool = True


class Load(_Operation):
    """Read a checkpoint. If it has no optimizer, training begins anew from its weights."""

    folder: str


class StartProfile(_Operation):
    """Record the policy's operations with torch's profiler, unless a recording is under way."""


class WriteProfile(_Operation):
    """Stop profiling the policy, and have each rank write its trace to the folder."""

    folder: str


class Vacate(_Operation):
    """Abandon the policy's unfinished pass, if any, and answer once its device memory is free."""


class Drop(_Operation):
    """Remove the policy from the trainer, and free its memory."""


Operation = (
    Create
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
    # Whether the pass was paused to let other policies run. A later `Continue` then gets the result.
    unfinished: bool = False

    def in_order(self) -> list[Floats]:
        """Each sequence's logprobs in the batch's order. All ranks' results must have been joined."""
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
