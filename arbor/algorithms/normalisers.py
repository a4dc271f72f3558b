"""What a GRPO loss is a mean over. Each normaliser gives the weight of one token of a rollout.

Since the normaliser is in that weight, the trainer only sums, and micro-batches cannot change a gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass

from arbor.algorithms.rollouts import Rollout
from arbor.config.run import RunOptions

# The length that Dr. GRPO divides the loss by if `max_completion_length` is unset, as in TRL.
_DEFAULT_MAX_LENGTH = 512


@dataclass(frozen=True)
class UpdateSize:
    """The mean number of rollouts and tokens in a step's optimizer updates, skipped groups included."""

    rollouts: float
    # The number of completion tokens in rollouts that are not masked for having been truncated.
    tokens: float


Normaliser = Callable[[Rollout, UpdateSize, RunOptions], float]


def token_mean(rollout: Rollout, update: UpdateSize, options: RunOptions) -> float:
    """Every token weighs the same."""
    return 1 / update.tokens


def sequence_mean(rollout: Rollout, update: UpdateSize, options: RunOptions) -> float:
    """Every rollout weighs the same, whatever its length."""
    return 1 / (update.rollouts * rollout.length)


def constant_length(rollout: Rollout, update: UpdateSize, options: RunOptions) -> float:
    """Weigh tokens as if every rollout had the greatest length allowed: Dr. GRPO's cure for length bias."""
    return 1 / (update.rollouts * (options.max_completion_length or _DEFAULT_MAX_LENGTH))
