"""Stored groups as people read them."""

import statistics
from dataclasses import dataclass

from arbor.algorithms.advantages import TokenAdvantages, estimator_for
from arbor.algorithms.rewards import is_masked
from arbor.algorithms.rollouts import Group, Rollout
from arbor.config.run import RunOptions
from arbor.sampling.models.chat import Chat


@dataclass(frozen=True)
class RolloutWithAdvantages:
    rollout: Rollout
    advantages: TokenAdvantages

    @property
    def mean_advantage(self) -> float:
        return statistics.mean(self.advantages)


def with_advantages(step: dict[int, Group], options: RunOptions) -> dict[int, list[RolloutWithAdvantages]]:
    """Both are by group number. It takes a whole step, since an estimator may compare across groups."""
    advantages = estimator_for(options).advantages(list(step.values()))
    return {
        number: list(map(RolloutWithAdvantages, group.rollouts, of_group))
        for (number, group), of_group in zip(step.items(), advantages, strict=True)
    }


def transcript(entry: RolloutWithAdvantages, options: RunOptions, chat: Chat) -> dict[str, object]:
    """The texts are the very tokens that are trained on, special ones included."""
    rollout = entry.rollout
    turns = [
        {
            "prompt": chat.tokenizer.decode(sample.prompt),
            "completion": chat.tokenizer.decode(sample.completion),
            "completion_tokens": len(sample.completion),
            "finish_reason": sample.finish_reason,
            "policy_version": sample.policy_version,
        }
        for sample in rollout.samples
    ]
    masked = is_masked(rollout, options)
    return {"reward": rollout.reward, "advantage": entry.mean_advantage, "masked": masked, "calls": turns}
