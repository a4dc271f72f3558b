"""The auxiliary loss that keeps a mixture's experts evenly used, as transformers and TRL define it.

The loss is the number of experts, times the sum over experts of each one's share of the tokens and its mean
probability. Both are taken over a whole update, so the cut into micro-batches cannot change the gradient.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count, takewhile

# Names of the trainer's sums: all routed tokens, and for expert `{}` its tokens and its router probability.
ROUTED, CHOSEN, PROBABILITY = "routed", "chosen/{}", "probability/{}"


@dataclass(frozen=True)
class Balance:
    """The load-balancing loss of one update, and its gradient."""

    value: float
    # The loss's derivative by each expert's router probability, the same at every token and layer.
    slopes: list[float]

    @classmethod
    def of(cls, sums: Mapping[str, float]) -> "Balance":
        experts = list(takewhile(lambda expert: CHOSEN.format(expert) in sums, count()))
        slopes = [len(experts) * sums[CHOSEN.format(expert)] / sums[ROUTED] ** 2 for expert in experts]
        return cls(sum(slopes[expert] * sums[PROBABILITY.format(expert)] for expert in experts), slopes)
