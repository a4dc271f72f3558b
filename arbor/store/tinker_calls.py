"""The calls of a Tinker training client, and their results, as they are stored.

They are stored by the names of their classes and fields, so renaming one needs a migration.
"""

from typing import Literal

from msgspec import Struct, field

from arbor.protocol.tokens import Floats, Ints
from arbor.store.records import Checkpoint

TinkerLoss = Literal["cross_entropy", "importance_sampling", "ppo", "cispo", "dro", "gspo", "dppo", "dpo"]
# The target of a position that is not scored.
NO_TARGET = -100


class Datum(Struct, frozen=True):
    """One training sequence. Each token predicts one target, or `columns` of them."""

    tokens: Ints
    targets: Ints
    columns: int | None
    # Each target's advantage or, for cross entropy and DPO, its weight.
    advantages: Floats
    # The reference model's logprobs for DPO, or else those at sampling. NaN means: use the trainer's own.
    logprobs: Floats | None = None
    ratio_mask: Floats | None = None


class ForwardBackwardCall(Struct, tag=True, frozen=True):
    """A call to compute a loss and, if `backward`, accumulate its gradient for the next optimizer step."""

    data: list[Datum]
    loss: TinkerLoss
    backward: bool
    clip_low_threshold: float | None = None
    clip_high_threshold: float | None = None
    beta: float = 0.0
    # The loss's settings that only DPO and DPPO have.
    other_settings: dict[str, float] = field(default_factory=dict)
    # Whether the optimizer step divides the summed gradient by its tokens or DPO pairs, as Loops expects.
    averaged: bool = False

    @property
    def unit(self) -> Literal["pairs", "tokens"]:
        return "pairs" if self.loss == "dpo" else "tokens"

    @property
    def units(self) -> int:
        """What the loss is averaged over: DPO's pairs, or else the tokens that have an advantage."""
        if self.unit == "pairs":
            return len(self.data) // 2
        return sum(int(datum.advantages.reshape(len(datum.tokens), -1).any(1).sum()) for datum in self.data)


class OptimStepCall(Struct, tag=True, frozen=True):
    learning_rate: float
    betas: tuple[float, float]
    epsilon: float
    weight_decay: float
    max_grad_norm: float


class SaveCall(Struct, tag=True, frozen=True):
    name: str
    checkpoint: Checkpoint
    optimizer: bool = False
    overwrite: bool = False


class LoadCall(Struct, tag=True, frozen=True):
    source: str
    optimizer: bool


TinkerCall = ForwardBackwardCall | OptimStepCall | SaveCall | LoadCall


def closes_step(call: TinkerCall) -> bool:
    return isinstance(call, OptimStepCall | LoadCall)


class ForwardBackwardResult(Struct, tag=True, frozen=True):
    loss: float
    # For each datum, its targets' logprobs, and how many targets each token has.
    logprobs: list[Floats]
    columns: list[int | None]
    # How many tokens or pairs the loss sums over, and whether the optimizer step divides by that.
    units: int = 0
    averaged: bool = False


class OptimStepResult(Struct, tag=True, frozen=True):
    metrics: dict[str, float]
    # The optimizer's step count after this call.
    optimizer_steps: int = 0


class SaveResult(Struct, tag=True, frozen=True):
    name: str
    checkpoint: Checkpoint


class LoadResult(Struct, tag=True, frozen=True):
    source: str
    optimizer_steps: int = 0


class CallFailure(Struct, tag=True, frozen=True):
    message: str
    callers_fault: bool


TinkerResult = ForwardBackwardResult | OptimStepResult | SaveResult | LoadResult | CallFailure
