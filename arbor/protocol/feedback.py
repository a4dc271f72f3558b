"""What a client says of its rollouts, and what the server answers."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from arbor.errors import InvalidInput

# The most rollouts in one posted group.
MAX_GROUP_SIZE = 4096
# The default options of a run that learns from rated replies, and how many of those make a step.
RATED_REPLY_OPTIONS = {"lora": True, "baseline": "running", "off_policy": True}
RATED_REPLIES_PER_STEP = 16


@dataclass(frozen=True)
class Feedback:
    """A client's verdict on a rollout, where one number is not enough. docs/rewards.md has the fields."""

    reward: float | Mapping[str, float | None] | None = None
    _: KW_ONLY
    # A reward for each of the rollout's calls to the model, or for some calls by their ids.
    call_rewards: Sequence[float] | Mapping[str, float] | None = None
    # An advantage to train on as it is: one for all the rollout's calls, or one for each.
    advantage: float | Sequence[float] | None = None
    # Text that is added to the prompt for the teacher model in distillation. The student never sees it.
    hint: str | None = None
    metadata: Mapping[str, Any] | None = None


def weighted_sum(rewards: Mapping[str, float | None], weights: Mapping[str, float]) -> float | None:
    """A rollout's reward from its named rewards, or None if none counts. A weight defaults to 1."""
    # An unused weight or an unweighted reward is normal, but both at once suggest a misspelt name.
    if (missing := weights.keys() - rewards.keys()) and (unweighted := rewards.keys() - weights.keys()):
        raise InvalidInput(
            f"reward: it has {min(unweighted)!r} but not {min(missing)!r}, and reward_weights has the "
            "reverse. If neither is misspelt, give None or null for a reward that does not apply"
        )
    parts = [
        weights.get(name, 1) * reward
        for name, reward in rewards.items()
        if reward is not None and weights.get(name) != 0
    ]
    return sum(parts) if parts else None


@dataclass(frozen=True, kw_only=True)
class Receipt:
    """The server's answer to a group of rollouts that a client sent for training."""

    group_id: str
    outcome: Literal["queued", "skipped", "duplicate"]
    reason: str | None
    # How many rollouts train on the exact sampled tokens. `retokenized` counts those rebuilt from their text.
    exact: int = 0
    retokenized: int = 0
    # How many rollouts were left out for being older than the run's `max_sample_age`.
    stale: int = 0
    # How many episodes were left out because they never called the model.
    empty: int = 0
