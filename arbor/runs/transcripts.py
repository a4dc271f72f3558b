"""Stored groups as people read them."""

from dataclasses import dataclass

from arbor.config.run import RunOptions
from arbor.runs.advantages import advantages, is_masked
from arbor.sampling.chat import Chat
from arbor.store.records import Group, Rollout


@dataclass(frozen=True)
class Judged:
    """A group, and the advantage of each of its rollouts."""

    number: int
    group: Group
    advantages: list[float]


def judge_step(numbered: dict[int, Group], options: RunOptions) -> list[Judged]:
    judged = zip(numbered.items(), advantages(list(numbered.values()), options), strict=True)
    return [Judged(number, group, each) for (number, group), each in judged]


def transcript(rollout: Rollout, advantage: float, options: RunOptions, chat: Chat) -> dict[str, object]:
    """The texts are the very tokens that are trained on, special ones included."""
    calls = [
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
    return {"reward": rollout.reward, "advantage": advantage, "masked": masked, "calls": calls}
