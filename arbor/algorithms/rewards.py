"""How a run's length options change a rollout's reward, or keep the rollout out of the loss."""

import statistics

from arbor.algorithms.rollouts import Rollout
from arbor.config.run import RunOptions


def shaped_reward(rollout: Rollout, options: RunOptions) -> float:
    """A positive reward fades to zero between the soft and the hard limit on a completion's length."""
    soft, hard = options.soft_completion_penalty_length, options.max_completion_length
    if soft is None or hard is None or rollout.reward <= 0:
        return rollout.reward
    longest = max(sample.turn.completion_length for sample in rollout.samples)
    return rollout.reward * min(1, max(0, (hard - longest) / (hard - soft)))


def is_masked(rollout: Rollout, options: RunOptions) -> bool:
    """A masked rollout's reward counts towards the baseline, but its tokens carry no loss."""
    return options.mask_truncated_completions and rollout.truncated


def reward_std(rewards: list[float]) -> float:
    return statistics.stdev(rewards) if len(rewards) > 1 else 0.0
