"""Checking a posted rollout's rewards and hint against the model calls (turns) that it consists of."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from arbor.algorithms.rollouts import Hint, Rollout, SampledTurn
from arbor.chat.hints import hinted_turns
from arbor.config.basics import MAX_REWARD
from arbor.config.run import RunOptions
from arbor.errors import InvalidInput
from arbor.protocol.feedback import Feedback, weighted_sum
from arbor.sampling.models.model import Model
from arbor.store.records import Teacher


@dataclass(frozen=True)
class FeedbackReader:
    """Checks posted feedback against one run's model and options. Its methods block."""

    model: Model
    options: RunOptions
    teacher: Teacher | None

    def rollout(self, samples: list[SampledTurn], sample_ids: list[str], feedback: Feedback) -> Rollout:
        """Join a rollout's samples with its feedback. Each error's message begins with the field's name."""
        reward, named = self._reward(feedback.reward)
        advantage = feedback.advantage
        rollout = Rollout(
            samples,
            reward,
            named,
            _turn_rewards(feedback.call_rewards, sample_ids, len(samples)),
            [advantage] * len(samples)
            if isinstance(advantage, int | float)
            else _one_for_each("advantage", advantage, len(samples)),
            self._hint(feedback.hint, samples) if feedback.hint else None,
            json.dumps(feedback.metadata) if feedback.metadata else None,
        )
        signals = (feedback.reward, feedback.call_rewards, advantage, feedback.hint or None)
        if all(each is None for each in signals) and not self.teacher:
            raise InvalidInput(
                "reward: Field required, unless the item has call_rewards, an advantage or a hint, "
                "or its run has a teacher"
            )
        if self.teacher and self.teacher.embeddings < self.model.chat.vocabulary.size:
            _require_known_to(self.teacher, samples)
        return rollout

    def _reward(
        self, posted: float | Mapping[str, float | None] | None
    ) -> tuple[float | None, dict[str, float]]:
        if not isinstance(posted, Mapping):
            return posted, {}
        total = weighted_sum(posted, self.options.reward_weights)
        if abs(total or 0) > MAX_REWARD:
            raise InvalidInput(f"reward: the weighted sum is beyond {MAX_REWARD:g}")
        return total, {name: value for name, value in posted.items() if value is not None}

    def _hint(self, text: str, samples: list[SampledTurn]) -> Hint | None:
        """The rollout with the hint `text` in its prompts, for a teacher to score. None if too long."""
        turns = hinted_turns(self.model.chat, samples, text)
        longest = max(len(turn.tokens) for turn in turns)
        return Hint(text, turns) if longest <= (self.teacher or self.model).context_length else None


def _turn_rewards(
    posted: Sequence[float] | Mapping[str, float] | None, sample_ids: list[str], turns: int
) -> list[float] | None:
    if not isinstance(posted, Mapping):
        return _one_for_each("call_rewards", posted, turns)
    places, rewards = {sample_id: place for place, sample_id in enumerate(sample_ids)}, [0.0] * turns
    for sample_id, reward in posted.items():
        if (place := places.get(whole_id(sample_id))) is None:
            raise InvalidInput(f"call_rewards: {sample_id!r} is not the id of one of the item's calls")
        rewards[place] += reward
    return rewards


def _one_for_each(name: str, numbers: Sequence[float] | None, turns: int) -> list[float] | None:
    if numbers is not None and len(numbers) != turns:
        raise InvalidInput(f"{name}: it has {len(numbers)} number(s), but the item has {turns} call(s)")
    return None if numbers is None else list(numbers)


def _require_known_to(teacher: Teacher, samples: list[SampledTurn]) -> None:
    """Refuse token ids beyond the teacher's embedding table, whose size the tokenizer does not fix."""
    if (highest := max(sample.turn.tokens.array().max() for sample in samples)) >= teacher.embeddings:
        raise InvalidInput(f"teacher: the item has the token id {highest}, which the teacher does not have")


def whole_id(sample_id: str) -> str:
    """A sample's full id, `RESPONSE:CHOICE`. A response's id alone stands for its first choice."""
    return sample_id if ":" in sample_id else f"{sample_id}:0"
