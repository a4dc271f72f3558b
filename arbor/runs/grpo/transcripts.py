"""Stored groups as people read them."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from arbor.algorithms.advantages import estimator_for
from arbor.algorithms.distillation import is_taught
from arbor.algorithms.rewards import TurnValues, is_masked, shaped_reward, shaped_turn_rewards
from arbor.algorithms.rollouts import Group, Rollout, SampledTurn
from arbor.chat.chat import Chat
from arbor.chat.conversation import Message, make_message
from arbor.chat.dialogue import PROMPT, dialogue, lines_of
from arbor.config.run import RunOptions
from arbor.protocol.tokens import common_prefix


@dataclass(frozen=True)
class RolloutWithAdvantages:
    rollout: Rollout
    # Each turn's advantage from rewards. It omits any distillation term, which only the trainer computes.
    advantages: TurnValues

    @property
    def mean_advantage(self) -> float:
        """The rollout's advantage, as a mean over its completion tokens."""
        lengths, first = (
            [sample.turn.completion_length for sample in self.rollout.samples],
            self.advantages[0],
        )
        return float(first + np.average(self.advantages - first, weights=lengths))


def with_advantages(step: dict[int, Group], options: RunOptions) -> dict[int, list[RolloutWithAdvantages]]:
    """Each rollout of a step with its advantages, by group number. Empty groups are left out.

    It takes a whole step, since an estimator may compare rewards across groups.
    """
    step = {number: group for number, group in step.items() if group.rollouts}
    advantages = estimator_for(options).turn_advantages(list(step.values()))
    return {
        number: list(map(RolloutWithAdvantages, group.rollouts, of_group))
        for (number, group), of_group in zip(step.items(), advantages, strict=True)
    }


@dataclass(frozen=True)
class Form:
    # Whether each turn's prompt is shown without the prefix that it shares with the previous turn.
    new_only: bool
    # Whether each turn is also shown as chat messages: those new in its prompt, and its parsed reply.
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


def described_turns(samples: list[SampledTurn], chat: Chat | None, form: Form) -> list[dict[str, object]]:
    """Turns as the HTTP API shows them. Their text is decoded from the trained tokens, if `chat` is given."""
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
        for turn, texts in zip(turns, _texts(samples, chat, form.new_only), strict=True):
            turn |= texts
    if form.as_messages and (chat or all(sample.exchange for sample in samples)):
        lines = (turn_lines(sample, chat) for sample in samples)
        for turn, new in zip(turns, dialogue(lines), strict=True):
            turn["continues"] = new.continues
            turn["messages"], turn["reply"] = list(map(_shown, new.messages)), _shown(new.reply)
    return turns


def _texts(samples: list[SampledTurn], chat: Chat, new_only: bool) -> Iterator[dict[str, object]]:
    before, pieces = np.empty(0, np.int32), list[bytes]()
    for sample in samples:
        tokens, length = sample.turn.tokens.array(), sample.turn.prompt_length
        shared = common_prefix(before, tokens[:length])
        # Only tokens that the previous turn lacks are decoded, since every prompt repeats the conversation.
        pieces[shared:] = map(chat.vocabulary.bytes_of, tokens[shared:].tolist())
        prompt = _joined(pieces[shared if new_only else 0 : length])
        yield {"prompt": prompt, "completion": _joined(pieces[length:])}
        before = tokens


def _joined(pieces: list[bytes]) -> str:
    return b"".join(pieces).decode(errors="replace")


def turn_lines(sample: SampledTurn, chat: Chat | None) -> list[str]:
    """A turn's messages and reply as JSON. One that was stored without them is the text of its tokens."""
    if sample.exchange:
        return lines_of(sample.exchange)
    assert chat
    completion = [token for token in sample.turn.completion.tolist() if token not in chat.end_tokens]
    prompt, reply = map(chat.vocabulary.text, (sample.turn.prompt.tolist(), completion))
    return [json.dumps(make_message(PROMPT, prompt)), json.dumps(make_message("assistant", reply))]


def _shown(message: Message) -> Message:
    """A stored message, with its reasoning and tool calls under the HTTP API's names."""
    calls = [{"id": call["id"], **call["function"]} for call in message.get("tool_calls", [])]
    rest = {key: value for key, value in message.items() if key not in ("reasoning_content", "tool_calls")}
    return make_message(**rest, reasoning=message.get("reasoning_content"), tool_calls=calls)
