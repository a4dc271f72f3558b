"""Learning from a fixed set of examples: SFT and DPO."""

import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import ClassVar

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from arbor.algorithms.metrics import Metrics, finite
from arbor.algorithms.schedules import learning_rate
from arbor.algorithms.updates import NOT_FINITE, StepResult, TrainablePolicy, token_counts, update
from arbor.config.run import LearningRates, RunOptions
from arbor.protocol.messages import Loss, TrainingSequence, Turn
from arbor.protocol.tokens import Floats, floats


class Example(Struct, frozen=True):
    """One line of a training file, as tokens. It is saved by field name, so renaming breaks old data."""

    # The turns to train on. For DPO there are two: the preferred completion, and then the rejected one.
    turns: list[Turn]
    # For DPO, the completions' logprobs under the weights that the job began with.
    reference_logprobs: Floats | None = None


class Objective(ABC):
    loss: Loss
    rates: ClassVar[LearningRates]
    needs_reference: ClassVar[bool]

    @abstractmethod
    def sequence(self, example: Example) -> TrainingSequence: ...

    @abstractmethod
    def normaliser(self, sequences: list[TrainingSequence]) -> int:
        """The count that the summed loss is divided by, such as the batch's tokens or its examples."""


class Sft(Objective):
    loss = Loss("cross_entropy")
    rates = LearningRates(full_weights=1e-5, adapter=2e-4)
    needs_reference = False

    def sequence(self, example: Example) -> TrainingSequence:
        return TrainingSequence(example.turns, advantages=floats(1))

    def normaliser(self, sequences: list[TrainingSequence]) -> int:
        return sum(sequence.length for sequence in sequences)


class Dpo(Objective):
    rates = LearningRates(full_weights=1e-6, adapter=5e-5)
    needs_reference = True

    def __init__(self, beta: float) -> None:
        self.loss = Loss("dpo", {"dpo_beta": beta})

    def sequence(self, example: Example) -> TrainingSequence:
        signs = np.repeat(floats([1, -1]), [turn.completion_length for turn in example.turns])
        return TrainingSequence(example.turns, signs, reference_logprobs=example.reference_logprobs)

    def normaliser(self, sequences: list[TrainingSequence]) -> int:
        return len(sequences)


async def train_step(
    policy: TrainablePolicy, objective: Objective, batch: list[Example], step: int, options: RunOptions
) -> StepResult:
    rate = learning_rate(step, options)
    sequences = list(map(objective.sequence, batch))
    weight = 1 / objective.normaliser(sequences)
    sequences = [replace(sequence, weight=weight) for sequence in sequences]
    metrics = {"learning_rate": rate, "items": len(sequences)}
    if not (sums := await update(policy, sequences, objective.loss, rate, options)):
        return StepResult(metrics, warnings=[NOT_FINITE])
    metrics |= _loss_metrics(sums) | {"grad_norm": sums["grad_norm"], "completion_tokens": sums["tokens"]}
    metrics |= token_counts(sums)
    return StepResult(finite(metrics | {"entropy": sums["entropy"] / sums["tokens"]}), changed_weights=True)


async def validate(
    policy: TrainablePolicy, objective: Objective, batches: Iterable[list[Example]]
) -> Metrics:
    sums, count = Counter[str](), 0
    for batch in batches:
        sequences = list(map(objective.sequence, batch))
        sums.update((await policy.forward(sequences, objective.loss)).sums)
        count += objective.normaliser(sequences)
    return finite({f"validation_{name}": total / count for name, total in _loss_metrics(sums).items()})


async def with_reference_logprobs(
    policy: TrainablePolicy, objective: Objective, batch: list[Example]
) -> list[Example]:
    """Add DPO's reference logprobs. Called before training, while the policy still equals the reference."""
    logprobs = await policy.logprobs(list(map(objective.sequence, batch)))
    return [Example(example.turns, each) for example, each in zip(batch, logprobs, strict=True)]


@lru_cache(maxsize=8)
def epoch_order(examples: int, seed: int, epoch: int) -> list[int]:
    """The indices of the examples, in the shuffled order of one epoch."""
    # `shuffle` is avoided: a replay needs the same order, and only `random()` is stable across versions.
    generator = random.Random(f"{seed}:{epoch}")
    return sorted(range(examples), key=lambda _: generator.random())


def _loss_metrics(sums: Mapping[str, float]) -> Metrics:
    return {name: sums[name] for name in ("loss", "aux_loss", "margin", "accuracy") if name in sums}
