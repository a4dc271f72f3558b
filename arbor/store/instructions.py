"""What a client that runs its own loop can ask for, and the answers. Stored like the other records, and
by the names of these classes."""

from typing import Literal

from msgspec import Struct

from arbor.store.records import Checkpoint

LossName = Literal["cross_entropy", "importance_sampling", "ppo", "cispo", "dro", "gspo"]


class Datum(Struct, frozen=True):
    """The logits at each token score one target, or `columns` of them. The other lists follow the targets."""

    tokens: list[int]
    targets: list[int]
    columns: int | None
    # Cross entropy's weights too.
    advantages: list[float]
    logprobs: list[float] | None = None
    ratio_mask: list[float] | None = None


class _Tagged(Struct, tag=True, frozen=True):
    pass


class Learn(_Tagged, frozen=True):
    """Compute a loss and, if `backward`, add its gradient to the step's."""

    data: list[Datum]
    loss: LossName
    backward: bool
    clip_low_threshold: float | None = None
    clip_high_threshold: float | None = None
    beta: float = 0.0


class Optimize(_Tagged, frozen=True):
    learning_rate: float
    betas: tuple[float, float]
    epsilon: float
    weight_decay: float
    max_grad_norm: float


class Keep(_Tagged, frozen=True):
    name: str
    checkpoint: Checkpoint
    optimizer: bool = False
    overwrite: bool = False


class Restore(_Tagged, frozen=True):
    source: str
    optimizer: bool


Instruction = Learn | Optimize | Keep | Restore


def closes_step(instruction: Instruction) -> bool:
    return isinstance(instruction, Optimize | Restore)


class Scored(_Tagged, frozen=True):
    loss: float
    # For each datum.
    logprobs: list[list[float]]
    columns: list[int | None]


class Stepped(_Tagged, frozen=True):
    metrics: dict[str, float]


class Kept(_Tagged, frozen=True):
    name: str
    checkpoint: Checkpoint


class Restored(_Tagged, frozen=True):
    source: str


class Failed(_Tagged, frozen=True):
    message: str
    callers_fault: bool


Answer = Scored | Stepped | Kept | Restored | Failed
