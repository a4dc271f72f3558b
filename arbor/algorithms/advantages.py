"""Advantage estimators: from a step's rollouts to an advantage for each token."""

import statistics
from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from arbor.algorithms.rewards import is_masked, reward_std, shaped_reward
from arbor.algorithms.rollouts import Group, Rollout
from arbor.config.run import EstimatorName, RunOptions

# One for each completion token of a rollout, through its turns in order.
TokenAdvantages = NDArray[np.float64]

# TRL's guard against dividing by a vanishing standard deviation.
_STD_EPSILON = 1e-4


class Estimator(ABC):
    """It must depend on the options and the rollouts alone, since recovery computes a step again."""

    def __init__(self, options: RunOptions) -> None:
        self.options = options

    @abstractmethod
    def why_no_signal(self, rollouts: list[Rollout]) -> str | None:
        """Why a posted group cannot teach anything, if so. It is then skipped, and its receipt says why."""

    @abstractmethod
    def advantages(self, groups: list[Group]) -> list[list[TokenAdvantages]]:
        """For each of a step's groups, skipped ones included, the advantages of each of its rollouts.

        No group that it is given is empty.
        """


class GroupBaseline(Estimator):
    """GRPO's estimator: every token of a rollout gets the rollout's reward less its group's mean."""

    def why_no_signal(self, rollouts: list[Rollout]) -> str | None:
        if len(rollouts) < 2:
            return "a group of one has nothing to be compared with"
        if len({shaped_reward(rollout, self.options) for rollout in rollouts}) == 1:
            equal_as_posted = len({rollout.reward for rollout in rollouts}) == 1
            return "all rewards are equal" + ("" if equal_as_posted else " after the length penalty")
        if all(is_masked(rollout, self.options) for rollout in rollouts):
            return "every completion was truncated, and mask_truncated_completions is on"
        return None

    def advantages(self, groups: list[Group]) -> list[list[TokenAdvantages]]:
        rewards = [[shaped_reward(rollout, self.options) for rollout in group.rollouts] for group in groups]
        advantages = []
        for group, group_rewards, scale in zip(groups, rewards, self._scales(rewards), strict=True):
            # Unlike fmean, this mean is exact, so equal rewards give exactly zero.
            baseline = statistics.mean(group_rewards)
            pairs = zip(group.rollouts, group_rewards, strict=True)
            advantages.append([np.full(each.length, (reward - baseline) / scale) for each, reward in pairs])
        return advantages

    def _scales(self, rewards: list[list[float]]) -> list[float]:
        """What each group's advantages are divided by."""
        match self.options.scale_rewards:
            case "group":
                return [reward_std(group) + _STD_EPSILON for group in rewards]
            case "batch":
                whole_step = [reward for group in rewards for reward in group]
                return [reward_std(whole_step) + _STD_EPSILON] * len(rewards)
            case "none":
                return [1.0] * len(rewards)


# By the run option `baseline`.
ESTIMATORS: dict[EstimatorName, type[Estimator]] = {"group": GroupBaseline}


def estimator_for(options: RunOptions) -> Estimator:
    return ESTIMATORS[options.baseline](options)
