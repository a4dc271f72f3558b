"""What GRPO learns from: samples, which make rollouts, which make groups.

They are stored by field name. A new field needs a default, and any other change needs a migration.
"""

from typing import Any, Literal

from msgspec import Struct, field

from arbor.protocol.messages import Turn
from arbor.protocol.tokens import Floats, TokenChain

EstimatorState = dict[str, float]


class Exchange(Struct, frozen=True):
    """What a client sent in one turn, and what it got. As chains, turns hold what they repeat only once."""

    # A line of JSON for each message, and then one for the reply. A message's content is any JSON, so parts
    # such as images, named by their hash, need no new format.
    messages: TokenChain
    # The tools and the chat template's options, as JSON. None if the prompt was plain text.
    setting: TokenChain | None = None


class SampledTurn(Struct, frozen=True):
    """One turn as it was drawn, exactly as the trainer will see it."""

    turn: Turn
    finish_reason: Literal["stop", "length"]
    # Both are None for text that was posted without having been sampled here.
    logprobs: Floats | None = None
    policy_version: int | None = None
    greedy: bool = False
    # Without it, the turn is shown as the plain text of its tokens.
    exchange: Exchange | None = None


class Hint(Struct, frozen=True):
    """Text that only the teacher sees."""

    text: str
    # The rollout's turns, with the text in their prompts.
    turns: list[Turn]


class Rollout(Struct, frozen=True):
    """One attempt at a task: the samples of the turns that earned a reward together."""

    samples: list[SampledTurn]
    # For all its turns alike. If named rewards were posted, this is their weighted sum.
    reward: float | None
    named_rewards: dict[str, float] = field(default_factory=dict)
    # These two have a number for each turn. Advantages that were posted are used as they are.
    turn_rewards: list[float] | None = None
    turn_advantages: list[float] | None = None
    hint: Hint | None = None
    # The client's own notes, as JSON.
    metadata: str | None = None

    @property
    def total_reward(self) -> float | None:
        """None if it has no reward of either kind."""
        return self.reward if self.turn_rewards is None else (self.reward or 0) + sum(self.turn_rewards)

    @property
    def length(self) -> int:
        """The number of completion tokens. Only those carry loss."""
        return sum(sample.turn.completion_length for sample in self.samples)

    @property
    def truncated(self) -> bool:
        return any(sample.finish_reason == "length" for sample in self.samples)

    def age_at(self, step: int) -> int:
        """How many versions its oldest sample is behind the policy that this step trains. 0 is on-policy."""
        versions = [sample.policy_version for sample in self.samples if sample.policy_version is not None]
        return step - 1 - min(versions, default=step - 1)


class Group(Struct, frozen=True):
    """Rollouts that were posted together, usually of one task."""

    rollouts: list[Rollout]
    # The estimator's reason, if it found no signal in the group.
    skipped: str | None = None
    # What the client measured and posted with the group.
    metrics: dict[str, float] = field(default_factory=dict)
    # How many more were posted, and left out for their age. That can leave none.
    stale: int = 0
    # What the estimator remembered when the group arrived. A replay needs nothing else of earlier groups.
    estimator_state: EstimatorState = field(default_factory=dict)
    # The run's metadata once the group was accepted, such as a client's place in its data.
    run_metadata: dict[str, Any] = field(default_factory=dict)
