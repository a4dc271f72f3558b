"""Stored groups as people read them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from arbor.algorithms.advantages import estimator_for
from arbor.algorithms.distillation import is_taught
from arbor.algorithms.rewards import TurnValues, is_masked, shaped_reward, shaped_turn_rewards
from arbor.algorithms.rollouts import Group, Rollout, Sample
from arbor.config.run import RunOptions
from arbor.protocol.tokens import common_prefix
from arbor.sampling.models.chat import Chat
from arbor.sampling.models.dialogue import Dialogue


@dataclass(frozen=True)
class RolloutWithAdvantages:
    rollout: Rollout
    # Without a teacher's part, which only the trainer knows.
    advantages: TurnValues

    @property
    def mean_advantage(self) -> float:
        """Over its tokens."""
        lengths, first = (
            [sample.turn.completion_length for sample in self.rollout.samples],
            self.advantages[0],
        )
        return float(first + np.average(self.advantages - first, weights=lengths))


def with_advantages(step: dict[int, Group], options: RunOptions) -> dict[int, list[RolloutWithAdvantages]]:
    """Both are by group number. It takes a whole step, since an estimator may compare across groups.

    Empty groups are left out.
    """
    step = {number: group for number, group in step.items() if group.rollouts}
    advantages = estimator_for(options).turn_advantages(list(step.values()))
    return {
        number: list(map(RolloutWithAdvantages, group.rollouts, of_group))
        for (number, group), of_group in zip(step.items(), advantages, strict=True)
    }


@dataclass(frozen=True)
class Form:
    # Whether a prompt's text begins where it departs from the turn before.
    new_only: bool
    # Whether each turn also has its new messages, and its reply in parts.
    as_messages: bool


def transcript(
    entry: RolloutWithAdvantages, options: RunOptions, chat: Chat | None, form: Form
) -> dict[str, object]:
    rollout = entry.rollout
    shaped = shaped_reward(rollout, options) + sum(shaped_turn_rewards(rollout, options))
    turns = described_turns(rollout.samples, chat, form)
    rewards: Sequence[float | None] = rollout.turn_rewards or [None] * len(turns)
    return {
        "reward": rollout.total_reward,
        "shaped_reward": None if rollout.total_reward is None else shaped,
        "named_rewards": rollout.named_rewards,
        "advantage": entry.mean_advantage,
        "masked": is_masked(rollout, options),
        "taught": is_taught(rollout, options),
        "hint": rollout.hint and rollout.hint.text,
        "metadata": json.loads(rollout.metadata or "{}"),
        "calls": [
            turn | {"reward": reward, "advantage": advantage}
            for turn, reward, advantage in zip(turns, rewards, entry.advantages.tolist(), strict=True)
        ],
    }


def described_turns(samples: list[Sample], chat: Chat | None, form: Form) -> list[dict[str, object]]:
    """The texts are the very tokens that are trained on, special ones included. They need a `chat`."""
    turns: list[dict[str, object]] = [
        {
            "prompt": None,
            "completion": None,
            "completion_tokens": sample.turn.completion_length,
            "finish_reason": sample.finish_reason,
            "policy_version": sample.policy_version,
        }
        for sample in samples
    ]
    if chat:
        for turn, texts in zip(turns, _texts(samples, chat, form), strict=True):
            turn |= texts
    return turns


def _texts(samples: list[Sample], chat: Chat, form: Form) -> Iterator[dict[str, object]]:
    dialogue = Dialogue(chat) if form.as_messages else None
    before, pieces = np.empty(0, np.int32), list[bytes]()
    for sample in samples:
        tokens, length = sample.turn.tokens.array(), sample.turn.prompt_length
        shared = common_prefix(before, tokens[:length])
        # Only what is new is looked up, since every prompt repeats the conversation.
        pieces[shared:] = map(chat.vocabulary.bytes_of, tokens[shared:].tolist())
        new, completion = _joined(pieces[shared:length]), _joined(pieces[length:])
        texts: dict[str, object] = {
            "prompt": new if form.new_only else _joined(pieces[:length]),
            "completion": completion,
        }
        if dialogue:
            reply = _joined(pieces[length : -1 if tokens[-1] in chat.end_tokens else None])
            texts |= vars(dialogue.add(_joined(pieces[:length]), new, reply))
        yield texts
        before = tokens


def _joined(pieces: list[bytes]) -> str:
    return b"".join(pieces).decode(errors="replace")
