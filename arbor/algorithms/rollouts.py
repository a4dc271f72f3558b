"""What GRPO learns from: sampled turns, which make rollouts, which make groups.

These structs are stored by field name. A new field needs a default, and any other change needs a migration.
"""

from typing import Any, Literal

from msgspec import Struct, field

from arbor.protocol.messages import Turn
from arbor.protocol.tokens import Floats, TokenChain

EstimatorState = dict[str, float]


class Exchange(Struct, frozen=True):
    """One turn's messages and reply as JSON, stored like tokens so that turns share a common prefix."""

    # A line of JSON for each message, and then one for the reply. A message's content may be any JSON, so
    # parts such as images would need no new format.
    messages: TokenChain
    # The request's tools and chat template options, as JSON. None if the prompt was plain text.
    setting: TokenChain | None = None


class SampledTurn(Struct, frozen=True):
    """One prompt and its sampled completion, in exactly the tokens that the trainer will see."""

    turn: Turn
    finish_reason: Literal["stop", "length"]
    # `logprobs` and `policy_version` are None for text that was posted without being sampled by Arbor.
    logprobs: Floats | None = None
    policy_version: int | None = None
    greedy: bool = False
    # The turn's messages and reply. If None, the turn is shown as the plain text of its tokens.
    exchange: Exchange | None = None
    # For a reply under an alias, the version of the alias that gave it.
    alias_version: int | None = None


class Hint(Struct, frozen=True):
    """Text that only the teacher sees."""

    text: str
    # The rollout's turns as the teacher reads them, with the hint's text added to their prompts.
    turns: list[Turn]


class Rollout(Struct, frozen=True):
    """One attempt at a task: the sampled turns that earned a reward together."""

    samples: list[SampledTurn]
    # The reward that all the rollout's turns share. If named rewards were posted, it is their weighted sum.
    reward: float | None
    named_rewards: dict[str, float] = field(default_factory=dict)
    # A reward and an advantage for each turn, if posted. Posted advantages replace the estimator's.
    turn_rewards: list[float] | None = None
    turn_advantages: list[float] | None = None
    hint: Hint | None = None
    # The client's own notes on the rollout, as JSON.
    metadata: str | None = None

    @property
    def total_reward(self) -> float | None:
        """The rollout's reward plus its turns' rewards, or None if it has neither."""
        return self.reward if self.turn_rewards is None else (self.reward or 0) + sum(self.turn_rewards)

    @property
    def length(self) -> int:
        """The number of completion tokens in all turns. Prompt tokens carry no loss, and do not count."""
        return sum(sample.turn.completion_length for sample in self.samples)

    @property
    def truncated(self) -> bool:
        return any(sample.finish_reason == "length" for sample in self.samples)

    def age_at(self, step: int) -> int:
        """How many versions the oldest sample is behind the policy that `step` trains. 0 is on-policy."""
        versions = [sample.policy_version for sample in self.samples if sample.policy_version is not None]
        return step - 1 - min(versions, default=step - 1)


class Group(Struct, frozen=True):
    """Rollouts that were posted together, usually of one task."""

    rollouts: list[Rollout]
    # Why the estimator found nothing to learn from the group, or None if the group is trained.
    skipped: str | None = None
    # Metrics that the client measured and posted with the group.
    metrics: dict[str, float] = field(default_factory=dict)
    # How many rollouts were posted with the group but left out as too old, which may be all of them.
    stale: int = 0
    # The advantage estimator's state, such as a running mean, on arrival. It lets a step be replayed alone.
    estimator_state: EstimatorState = field(default_factory=dict)
    # The run's metadata once the group was accepted, such as a client's place in its data.
    run_metadata: dict[str, Any] = field(default_factory=dict)
    # A label for the group's task, which is the same whenever the task comes up.
    task: str | None = None
