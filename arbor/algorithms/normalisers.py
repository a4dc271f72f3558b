"""What a GRPO loss is a mean over. Each normaliser gives the weight of one token of a rollout.

With the normaliser folded into that weight the trainer only sums, so micro-batches cannot change a gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass

from arbor.algorithms.rollouts import Rollout
from arbor.config.run import RunOptions

# TRL's default max_completion_length.
_DEFAULT_MAX_LENGTH = 512


@dataclass(frozen=True)
class UpdateSize:
    """One optimizer update's equal share of its step, skipped groups included."""

    rollouts: float
    # The completion tokens of the rollouts that are not masked.
    tokens: float


Normaliser = Callable[[Rollout, UpdateSize, RunOptions], float]


def token_mean(rollout: Rollout, update: UpdateSize, options: RunOptions) -> float:
    """Every token weighs the same."""
    return 1 / update.tokens


def sequence_mean(rollout: Rollout, update: UpdateSize, options: RunOptions) -> float:
    """Every rollout weighs the same, whatever its length."""
    return 1 / (update.rollouts * rollout.length)


def constant_length(rollout: Rollout, update: UpdateSize, options: RunOptions) -> float:
    """As if every rollout had the greatest length allowed, which is Dr. GRPO's cure for length bias."""
    return 1 / (update.rollouts * (options.max_completion_length or _DEFAULT_MAX_LENGTH))
