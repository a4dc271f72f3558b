"""Advantage estimators: from a step's rollouts to an advantage for each token."""

import math
import statistics
from abc import ABC, abstractmethod
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from arbor.algorithms.distillation import is_taught
from arbor.algorithms.rewards import (
    TurnValues,
    discounted_returns,
    is_masked,
    shaped_reward,
    shaped_turn_rewards,
    total_rewards,
)
from arbor.algorithms.rollouts import EstimatorState, Group, Rollout
from arbor.config.run import EstimatorName, RunOptions

# One advantage for each completion token of a rollout, with all its turns concatenated.
TokenAdvantages = NDArray[np.float64]

# Added to a standard deviation before dividing by it, with the same value as in TRL.
_STD_EPSILON = 1e-4
# A new reward has at least this weight in the running mean, so the mean follows about the last 20 rewards.
_RUNNING_RATE = 0.05
# Another policy's rewards do not rise with training, so their mean can be steadier.
_OFF_POLICY_RATE = 0.001


class Estimator(ABC):
    """Turns rewards into advantages. It keeps no state, so a step replayed after a crash comes out equal.

    A subclass's methods see only rollouts that have a reward, since advantages that a client posted or that a
    teacher model gives need no baseline.
    """

    def __init__(self, options: RunOptions) -> None:
        self.options = options

    @abstractmethod
    def compare(self, groups: list[Group]) -> list[list[TurnValues]]:
        """The advantages of each turn of each rollout in a step's groups, skipped groups included.

        Every group that is passed in has at least one rollout.
        """

    def why_flat(self, rollouts: list[Rollout]) -> str | None:
        """The reason why a group's rewards teach nothing, or None if they teach something."""
        return None

    def state_after(self, state: EstimatorState, rollouts: list[Rollout]) -> EstimatorState:
        """The state, such as a running mean, after these rollouts. It is stored with the next group."""
        return state

    def why_no_signal(self, rollouts: list[Rollout]) -> str | None:
        """Why a group would give no gradient and is skipped, as told to the client. None if it trains."""
        if any(is_taught(each, self.options) or any(each.turn_advantages or []) for each in rollouts):
            reason = None
        elif all(each.turn_advantages for each in rollouts):
            reason = "all advantages are zero"
        else:
            reason = self.why_flat(rewarded(rollouts)) if rewarded(rollouts) else "no rollout has a reward"
        if not reason and all(is_masked(rollout, self.options) for rollout in rollouts):
            return "every completion was truncated, and mask_truncated_completions is on"
        return reason

    def turn_advantages(self, groups: list[Group]) -> list[list[TurnValues]]:
        """Advantages by group, rollout and turn. Those that the client posted replace the estimates."""
        compared = [
            Group(some, estimator_state=each.estimator_state)
            for each in groups
            if (some := rewarded(each.rollouts))
        ]
        estimates = (values for group in (self.compare(compared) if compared else []) for values in group)

        def of(rollout: Rollout) -> TurnValues:
            estimate = np.zeros(len(rollout.samples)) if rollout.total_reward is None else next(estimates)
            return np.array(rollout.turn_advantages) if rollout.turn_advantages else estimate

        return [list(map(of, group.rollouts)) for group in groups]

    def advantages(self, groups: list[Group]) -> list[list[TokenAdvantages]]:
        """The tokens' advantages for each rollout of each group. Each token gets that of its turn."""
        return [
            [
                np.repeat(values, [sample.turn.completion_length for sample in rollout.samples])
                for rollout, values in zip(group.rollouts, of_group, strict=True)
            ]
            for group, of_group in zip(groups, self.turn_advantages(groups), strict=True)
        ]


def rewarded(rollouts: list[Rollout]) -> list[Rollout]:
    return [rollout for rollout in rollouts if rollout.total_reward is not None]


class GroupBaseline(Estimator):
    """GRPO's estimator: compares a rollout with its group, and its nth turn with the others' nth turns."""

    def why_flat(self, rollouts: list[Rollout]) -> str | None:
        if len(rollouts) < 2:
            return "a group of one has nothing to be compared with"
        if not any(values.any() for values in self._centred(rollouts)):
            equal_as_posted = len(set(total_rewards(rollouts))) == 1
            penalised = self.options.soft_completion_penalty_length is not None and not equal_as_posted
            return "all rewards are equal" + (" after the length penalty" if penalised else "")
        return None

    def compare(self, groups: list[Group]) -> list[list[TurnValues]]:
        centred = [self._centred(group.rollouts) for group in groups]
        match self.options.scale_rewards:
            case "group":
                scales = [_spread(group) + _STD_EPSILON for group in centred]
            case "batch":
                whole_step = [rollout for group in groups for rollout in group.rollouts]
                scales = [_spread(self._centred(whole_step)) + _STD_EPSILON] * len(groups)
            case "none":
                scales = [1.0] * len(groups)
        return [[values / scale for values in group] for group, scale in zip(centred, scales, strict=True)]

    def _centred(self, rollouts: list[Rollout]) -> list[TurnValues]:
        rewards = [shaped_reward(rollout, self.options) for rollout in rollouts]
        # Unlike `fmean`, `statistics.mean` is exact, so equal rewards give advantages of exactly zero.
        baseline = statistics.mean(rewards)
        of_turns = [shaped_turn_rewards(rollout, self.options) for rollout in rollouts]
        returns = [discounted_returns(each, self.options.discount) for each in of_turns]
        by_place = _means_by_shared_place(returns)
        # Turns that only the longest rollout reached have no peers, so their baseline uses the mean reward.
        if alone := max(map(len, returns)) - len(by_place):
            usual = [statistics.mean(chain(*of_turns))] * alone
            by_place = np.append(by_place, discounted_returns(usual, self.options.discount))
        pairs = zip(rewards, returns, strict=True)
        return [(reward - baseline) + (values - by_place[: len(values)]) for reward, values in pairs]


def _means_by_shared_place(returns: list[TurnValues]) -> TurnValues:
    """The mean return at each turn index that at least two rollouts have reached."""
    table = np.full((len(returns), max(map(len, returns))), np.nan)
    for row, values in zip(table, returns, strict=True):
        row[: len(values)] = values
    # The mean is taken relative to the lowest return, so that equal returns give it without rounding.
    lowest = np.nanmin(table, axis=0)
    means: TurnValues = lowest + np.nanmean(table - lowest, axis=0)
    return means.compress(np.isfinite(table).sum(axis=0) > 1)


def _spread(centred: list[TurnValues]) -> float:
    """The sample standard deviation, in which each rollout weighs the same, whatever its number of turns."""
    return math.sqrt(sum(np.square(values).mean() for values in centred) / max(1, len(centred) - 1))


class RunningBaseline(Estimator):
    """An estimator for lone rollouts, which compares each with a moving mean of earlier rewards."""

    def compare(self, groups: list[Group]) -> list[list[TurnValues]]:
        return [
            [self._returns(rollout) - group.estimator_state.get("mean", 0) for rollout in group.rollouts]
            for group in groups
        ]

    def state_after(self, state: EstimatorState, rollouts: list[Rollout]) -> EstimatorState:
        # The mean starts as if one reward of 0 had been seen, so that even the first rollout teaches.
        mean, count = state.get("mean", 0), state.get("count", 1)
        least_rate = _OFF_POLICY_RATE if self.options.off_policy else _RUNNING_RATE
        for rollout in rollouts:
            count += 1
            mean += max(1 / count, least_rate) * (float(self._returns(rollout).mean()) - mean)
        return {"mean": mean, "count": count}

    def _returns(self, rollout: Rollout) -> TurnValues:
        returns = discounted_returns(shaped_turn_rewards(rollout, self.options), self.options.discount)
        return np.add(returns, shaped_reward(rollout, self.options), dtype=np.float64)


# The estimators, by their value of the run option `baseline`.
ESTIMATORS: dict[EstimatorName, type[Estimator]] = {"group": GroupBaseline, "running": RunningBaseline}


def estimator_for(options: RunOptions) -> Estimator:
    return ESTIMATORS[options.baseline](options)
