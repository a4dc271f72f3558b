"""From rewards to advantages."""

import statistics

from arbor.config.run import RunOptions
from arbor.store.records import Group, Rollout

# TRL's guard against dividing by a vanishing spread.
_SPREAD_EPSILON = 1e-4


def shaped_reward(rollout: Rollout, options: RunOptions) -> float:
    """A positive reward fades to zero between the soft and the hard limit on a completion's length."""
    soft, hard = options.soft_completion_penalty_length, options.max_completion_length
    if soft is None or hard is None or rollout.reward <= 0:
        return rollout.reward
    longest = max(len(sample.completion) for sample in rollout.samples)
    return rollout.reward * min(1, max(0, (hard - longest) / (hard - soft)))


def is_masked(rollout: Rollout, options: RunOptions) -> bool:
    """A masked rollout counts towards its group's mean, and carries no loss."""
    return options.mask_truncated_completions and rollout.truncated


def why_no_signal(rollouts: list[Rollout], options: RunOptions) -> str | None:
    if len(rollouts) < 2:
        return "a group of one has nothing to be compared with"
    if len({shaped_reward(rollout, options) for rollout in rollouts}) == 1:
        equal_as_posted = len({rollout.reward for rollout in rollouts}) == 1
        return "all rewards are equal" + ("" if equal_as_posted else " after the length penalty")
    if all(is_masked(rollout, options) for rollout in rollouts):
        return "every completion was truncated, and mask_truncated_completions is on"
    return None


def spread(values: list[float]) -> float:
    return statistics.stdev(values) if len(values) > 1 else 0.0


def advantages(groups: list[Group], options: RunOptions) -> list[list[float]]:
    """For each rollout of one step's groups, how much better it did than its group."""
    rewards = [[shaped_reward(rollout, options) for rollout in group.rollouts] for group in groups]
    match options.scale_rewards:
        case "group":
            scales = [spread(group) + _SPREAD_EPSILON for group in rewards]
        case "batch":
            scales = [spread([reward for group in rewards for reward in group]) + _SPREAD_EPSILON] * len(
                groups
            )
        case "none":
            scales = [1.0] * len(groups)
    # statistics.mean is exact, so equal rewards give exactly zero.
    means = map(statistics.mean, rewards)
    return [
        [(reward - mean) / scale for reward in group]
        for group, mean, scale in zip(rewards, means, scales, strict=True)
    ]
