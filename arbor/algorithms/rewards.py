"""Shaping rewards: the length penalty, the returns of a rollout's turns, and masking."""

import statistics

import numpy as np
from numpy.typing import NDArray

from arbor.algorithms.rollouts import Rollout
from arbor.config.run import RunOptions

# A number, such as a return or an advantage, for each turn of a rollout.
TurnValues = NDArray[np.float64]


def shaped_reward(rollout: Rollout, options: RunOptions) -> float:
    """The rollout's own reward, after the length penalty on its longest completion."""
    longest = max(sample.turn.completion_length for sample in rollout.samples)
    return _with_length_penalty(rollout.reward or 0, longest, options)


def shaped_turn_rewards(rollout: Rollout, options: RunOptions) -> list[float]:
    pairs = zip(rollout.turn_rewards or [0] * len(rollout.samples), rollout.samples, strict=True)
    return [_with_length_penalty(reward, sample.turn.completion_length, options) for reward, sample in pairs]


def discounted_returns(rewards: list[float], discount: float) -> TurnValues:
    """Each turn's own reward, plus the discounted rewards of the turns after it."""
    returns = np.array(rewards, float)
    for turn in reversed(range(len(returns) - 1)):
        returns[turn] += discount * returns[turn + 1]
    return returns


def _with_length_penalty(reward: float, length: int, options: RunOptions) -> float:
    """A positive reward fades to zero between the soft and the hard limit on a completion's length."""
    soft, hard = options.soft_completion_penalty_length, options.max_completion_length
    if soft is None or hard is None or reward <= 0:
        return reward
    return reward * min(1, max(0, (hard - length) / (hard - soft)))


def is_masked(rollout: Rollout, options: RunOptions) -> bool:
    """Whether a rollout is left out of the loss as truncated. Its reward still counts in the baseline."""
    return options.mask_truncated_completions and rollout.truncated


def total_rewards(rollouts: list[Rollout]) -> list[float]:
    """The total reward of each rollout that has one."""
    return [total for rollout in rollouts if (total := rollout.total_reward) is not None]


def reward_std(rewards: list[float]) -> float:
    return statistics.stdev(rewards) if len(rewards) > 1 else 0.0
