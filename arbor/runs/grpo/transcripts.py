"""Stored groups as people read them."""

import statistics
from dataclasses import dataclass

from arbor.algorithms.advantages import TokenAdvantages, estimator_for
from arbor.algorithms.rewards import is_masked
from arbor.algorithms.rollouts import Group, Rollout, Sample
from arbor.config.run import RunOptions
from arbor.protocol.tokens import common_prefix
from arbor.sampling.models.chat import Chat


@dataclass(frozen=True)
class RolloutWithAdvantages:
    rollout: Rollout
    advantages: TokenAdvantages

    @property
    def mean_advantage(self) -> float:
        return float(statistics.mean(self.advantages))


def with_advantages(step: dict[int, Group], options: RunOptions) -> dict[int, list[RolloutWithAdvantages]]:
    """Both are by group number. It takes a whole step, since an estimator may compare across groups.

    Empty groups are left out.
    """
    step = {number: group for number, group in step.items() if group.rollouts}
    advantages = estimator_for(options).advantages(list(step.values()))
    return {
        number: list(map(RolloutWithAdvantages, group.rollouts, of_group))
        for (number, group), of_group in zip(step.items(), advantages, strict=True)
    }


def transcript(
    entry: RolloutWithAdvantages, options: RunOptions, chat: Chat, new_only: bool
) -> dict[str, object]:
    rollout = entry.rollout
    return {
        "reward": rollout.reward,
        "advantage": entry.mean_advantage,
        "masked": is_masked(rollout, options),
        "calls": described_turns(rollout.samples, chat, new_only),
    }


def described_turns(samples: list[Sample], chat: Chat, new_only: bool) -> list[dict[str, object]]:
    """The texts are the very tokens that are trained on, special ones included.

    With `new_only`, a prompt begins where it departs from the turn before.
    """
    turns, before = list[dict[str, object]](), None
    for sample in samples:
        turn, tokens = sample.turn, sample.turn.tokens.array()
        prompt, completion = tokens[: turn.prompt_length], tokens[turn.prompt_length :]
        shared = common_prefix(before, prompt) if new_only and before is not None else 0
        turns.append(
            {
                "prompt": chat.vocabulary.text(prompt[shared:]),
                "completion": chat.vocabulary.text(completion),
                "completion_tokens": turn.completion_length,
                "finish_reason": sample.finish_reason,
                "policy_version": sample.policy_version,
            }
        )
        before = tokens
    return turns
