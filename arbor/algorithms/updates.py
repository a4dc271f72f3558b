"""What an algorithm can ask of the policy that it trains, and how one optimizer update is made."""

import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field

from arbor.algorithms.load_balancing import Balance
from arbor.algorithms.metrics import Metrics
from arbor.config.run import RunOptions
from arbor.protocol.messages import (
    Adam,
    Forward,
    ForwardBackward,
    Loss,
    Operation,
    OptimizerStep,
    Result,
    Scorer,
    TrainingSequence,
)
from arbor.protocol.tokens import Floats

NOT_FINITE = "a gradient was not finite, so its update was skipped"


@dataclass(frozen=True)
class TrainablePolicy:
    """A client for one policy in the trainer process. `perform` sends an operation and awaits its result."""

    name: str
    perform: Callable[[Operation, list[TrainingSequence] | None], Awaitable[Result]]

    async def logprobs(self, batch: list[TrainingSequence], scorer: Scorer = "policy") -> list[Floats]:
        """The logprobs of each sequence's completions, under the policy, reference or teacher model."""
        return (await self.perform(Forward(self.name, scorer), batch)).in_order()

    async def forward(self, batch: list[TrainingSequence], loss: Loss) -> Result:
        return await self.perform(Forward(self.name, loss=loss), batch)

    async def balance(self, batch: list[TrainingSequence]) -> Balance:
        return Balance.of((await self.perform(Forward(self.name, sums_routing=True), batch)).sums)

    async def forward_backward(
        self, batch: list[TrainingSequence], loss: Loss, expert_costs: list[float] | None = None
    ) -> Result:
        return await self.perform(ForwardBackward(self.name, loss, expert_costs), batch)

    async def optimizer_step(self, adam: Adam) -> float:
        """Apply the gradient and return its norm. If the norm is not finite, no weight is changed."""
        return (await self.perform(OptimizerStep(self.name, adam), None)).sums["grad_norm"]


@dataclass
class StepResult:
    metrics: Metrics
    changed_weights: bool = False
    warnings: list[str] = field(default_factory=list)


def token_counts(sums: Mapping[str, float]) -> Metrics:
    """How many tokens the trainer computed, and how many remain if shared prefixes count only once."""
    return {name: sums[name] for name in ("computed_tokens", "distinct_tokens") if name in sums}


async def update(
    policy: TrainablePolicy, batch: list[TrainingSequence], loss: Loss, rate: float, options: RunOptions
) -> dict[str, float] | None:
    """Make one update. Returns the loss's sums and `grad_norm`, or None if the gradient was not finite."""
    if weight := options.router_aux_loss_coef:
        balance = await policy.balance(batch)
        sums = (await policy.forward_backward(batch, loss, [weight * slope for slope in balance.slopes])).sums
        sums |= {"loss": sums["loss"] + weight * balance.value, "aux_loss": balance.value}
    else:
        sums = (await policy.forward_backward(batch, loss)).sums
    betas = options.adam_beta1, options.adam_beta2
    adam = Adam(rate, betas, options.adam_epsilon, options.weight_decay, options.max_grad_norm)
    norm = await policy.optimizer_step(adam)
    return sums | {"grad_norm": norm} if math.isfinite(norm) else None
