"""What the loops that Arbor runs itself have in common: a step is one or more updates, and has an outcome."""

import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from arbor.config.run import RunOptions
from arbor.protocol.messages import ForwardBackward, Item, Loss, Operation, OptimizerStep, Result

CallTrainer = Callable[[Operation, list[Item] | None], Awaitable[Result]]

NOT_FINITE = "a gradient was not finite, so its update was skipped"


@dataclass
class Outcome:
    metrics: dict[str, float]
    changed_weights: bool = False
    warnings: list[str] = field(default_factory=list)


async def update(
    call: CallTrainer, policy: str, loss: Loss, batch: list[Item], rate: float, options: RunOptions
) -> dict[str, float] | None:
    """The loss's sums and the gradient's norm. None if that was not finite, so that nothing changed."""
    betas = options.adam_beta1, options.adam_beta2
    optimize = OptimizerStep(
        policy, rate, betas, options.adam_epsilon, options.weight_decay, options.max_grad_norm
    )
    sums = (await call(ForwardBackward(policy, loss), batch)).sums | (await call(optimize, None)).sums
    return sums if math.isfinite(sums["grad_norm"]) else None
