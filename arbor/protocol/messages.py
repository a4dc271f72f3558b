"""The trainer's whole vocabulary: a few operations on a policy."""

from collections.abc import Sequence
from typing import Literal, Self

from msgspec import Struct, field

from arbor.protocol.tokens import Floats, Ints, TokenChain


class Turn(Struct, frozen=True):
    """One prompt and the completion that followed it. Only the completion's positions are scored.

    Samples and examples store their turns by field name.
    """

    # The prompt, and then the completion.
    tokens: TokenChain
    prompt_length: int
    # What the logits are divided by.
    temperature: float = 1.0
    # Tokens to score instead of the completion's own: equally many for each of its positions, in order.
    targets: Ints | None = None
    # What restricted the draw, and so restricts the softmax. As a chain, a schema is held once for all turns.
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
        return self.tokens.array()[self.prompt_length :].copy()  # A view would keep the prompt alive.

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

    Its arrays run over the scored tokens of all its turns. A single number stands for every token.
    """

    turns: list[Turn]
    # None stands for 0.
    advantages: Floats | None = None
    # Multiplies each token's loss. The normaliser is folded into it, so the trainer only ever sums.
    weight: float = 1.0
    # NaN or None stands for "the same as the trainer's".
    sampler_logprobs: Floats | None = None
    old_logprobs: Floats | None = None
    reference_logprobs: Floats | None = None
    # Weighs the tokens in the sequence's importance ratio. None stands for 1.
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
    # The weight of the teacher's logprob less the policy's, which is added to a token's advantage.
    teacher_weight: float = 0.0


class Adam(Struct):
    learning_rate: float
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    # 0 turns clipping off.
    max_grad_norm: float = 0.0
    # Multiplies the gradient first, for a normaliser that is known only after the step's last pass.
    gradient_scale: float = 1.0


class Lora(Struct):
    rank: int
    alpha: float
    # Layers' names, `all-attention` or `all-mlp`. None means every linear layer but the output head.
    targets: list[str] | None = None
    rank_stabilised: bool = False
    # The folder of a saved adapter, whose layers and settings stand in for those above.
    like: str | None = None


class TeacherFolders(Struct):
    # None for the trainer's own base model.
    model: str | None
    adapter: str | None
    # Whether it is loaded only once it is needed, as one that only reads hints may never be.
    on_demand: bool = False


# Whose logprobs are wanted. The reference is the weights that training began from, which also stand in for
# the teacher of a policy that has none.
Scorer = Literal["policy", "reference", "teacher"]


class _Operation(Struct, tag=True):
    policy: str


class Create(_Operation):
    lora: Lora | None
    seed: int
    micro_batch_tokens: int
    gradient_checkpointing: bool = False
    teacher: TeacherFolders | None = None
    fp32_head: bool = False
    # There is room for the activations of so many tokens, and layers are checkpointed beyond that. 0 stands
    # for a micro-batch's.
    held_tokens: int = 0
    # Whether shared prefixes may be held. Otherwise each micro-batch computes them again.
    holds_prefixes: bool = True
    # The share of a token's memory that checkpointing all layers frees.
    saved_by_checkpointing: float = 0.75
    # Python's time for a pass of any size, in tokens that the device computes meanwhile.
    overhead_tokens: int = 0
    # `held_tokens` counts on fast paths, whose activations take this share of the plain paths' memory.
    memory_of_fast_paths: float = 1.0


class Forward(_Operation):
    """Score the batch on the data socket."""

    scorer: Scorer = "policy"
    loss: Loss | None = None
    # Whether to sum where a mixture's routers send the tokens.
    sums_routing: bool = False


class ForwardBackward(_Operation):
    """Add the gradient of the loss on the data socket's batch to what the policy has accumulated."""

    loss: Loss
    # For a mixture, what each unit of each expert's probability adds to the loss, at any token and layer.
    expert_costs: list[float] | None = None


class Continue(_Operation):
    """Give another time slice to the policy's unfinished pass over a batch."""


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
    """Read a checkpoint. Without an optimizer, the policy keeps its own and training begins from there."""

    folder: str


class StartProfile(_Operation):
    """Record the policy's operations with torch's profiler, unless a recording is under way."""


class WriteProfile(_Operation):
    """End the policy's recording. Each rank writes a file."""

    folder: str


class Vacate(_Operation):
    """Give up any unfinished pass, and answer once its memory is back with the device."""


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
    """One rank's share of an answer. Ranks score different sequences, and their sums add up."""

    # By the index of the sequence in its batch.
    logprobs: dict[int, Floats] = field(default_factory=dict)
    sums: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # The time slice ran out, and the answer will come from a `Continue`.
    unfinished: bool = False

    def in_order(self) -> list[Floats]:
        """Each sequence's logprobs, once all ranks' results are joined."""
        return [self.logprobs[index] for index in range(len(self.logprobs))]


class Failure(Struct):
    message: str
    callers_fault: bool


class Status(Struct):
    """Each rank answers each command once."""

    command_id: int
    result: Result
    failure: Failure | None = None
    # For traces: who worked on it, from when to when.
    rank: int = 0
    began: float = 0
    ended: float = 0


# The command id under which a rank reports that it has started.
READY = 0
