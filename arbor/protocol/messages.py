"""The trainer's whole vocabulary: a few operations on a policy."""

import math
from typing import Literal

from msgspec import Struct, field


class Call(Struct):
    """One prompt and the tokens that followed it. Only the completion's places are scored."""

    prompt: list[int]
    completion: list[int]
    temperature: float = 1.0
    # What to score there instead of the completion itself: equally many tokens for each place in turn.
    targets: list[int] | None = None

    @property
    def scored(self) -> list[int]:
        return self.targets or self.completion


class Item(Struct):
    """What the loss sees as one sequence. Its lists run over the scored tokens of all its calls."""

    calls: list[Call]
    advantage: float | list[float] = 0.0
    # Multiplies each token's loss. Normalisers live here, so the trainer only ever sums.
    weight: float = 1.0
    # NaN or None stands for "the same as the trainer's".
    sampler_logprobs: list[float] | None = None
    old_logprobs: list[float] | None = None
    reference_logprobs: list[float] | None = None
    # Weighs the tokens in a sequence's ratio.
    ratio_mask: float | list[float] = 1.0

    @property
    def length(self) -> int:
        return sum(len(call.scored) for call in self.calls)


class Loss(Struct):
    """`likelihood` weighs each logprob by its advantage, and takes no ratio.

    `preference` is DPO's, for items whose advantage is 1 on the preferred reply and -1 on the other.
    """

    name: Literal["ppo", "cispo", "likelihood", "preference"]
    # Bounds on the ratio itself.
    clip_low: float = 0.0
    clip_high: float = math.inf
    # `sequence_token` has the sequence's ratio for its value, and the token's own for its gradient.
    ratio_level: Literal["token", "sequence", "sequence_token"] = "token"
    # Of the KL divergence from the reference.
    beta: float = 0.0
    # Of half the squared distance from the old logprobs.
    pull: float = 0.0


class Lora(Struct):
    rank: int
    alpha: float
    # Layers' names, `all-attention` or `all-mlp`. None means every linear layer but the output head.
    targets: list[str] | None = None


class _Operation(Struct, tag=True):
    policy: str


class Create(_Operation):
    lora: Lora | None
    seed: int
    micro_batch_tokens: int
    gradient_checkpointing: bool = False


class Forward(_Operation):
    """Score the batch on the data socket; with `reference`, under the weights that training began from."""

    reference: bool = False
    loss: Loss | None = None


class ForwardBackward(_Operation):
    """Add the gradient of the loss on the data socket's batch to what the policy has accumulated."""

    loss: Loss


class Continue(_Operation):
    """Give another turn to the policy's unfinished pass over a batch."""


class OptimizerStep(_Operation):
    learning_rate: float
    betas: tuple[float, float] = (0.9, 0.999)
    epsilon: float = 1e-8
    weight_decay: float = 0.0
    # 0 turns clipping off.
    max_grad_norm: float = 0.0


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


class Drop(_Operation):
    pass


Operation = Create | Forward | ForwardBackward | Continue | OptimizerStep | Publish | Save | Load | Drop


class Command(Struct):
    id: int
    operation: Operation


class Result(Struct):
    """One rank's share of an answer. Ranks score different items, and their sums add up."""

    logprobs: dict[int, list[float]] = field(default_factory=dict)
    sums: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # Its turn ran out, and the answer will come from a `Continue`.
    unfinished: bool = False


class Failure(Struct):
    message: str
    callers_fault: bool


class Status(Struct):
    """Each rank answers each command once."""

    command_id: int
    result: Result
    failure: Failure | None = None


# The command id under which a rank reports that it has started.
READY = 0
