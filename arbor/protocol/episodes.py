"""What an episode's name tells the server. `arbor.train` names its episodes `LABEL~ID`."""

import re
import uuid
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, kw_only=True)
class ClosedEpisode:
    sample_ids: list[str]
    # Whether the episode's last call to the model did not fit the context.
    overflowed: bool
    # The time since the episode's last call ended, or 0 while a call is under way.
    idle_seconds: float


class EpisodeName(str):
    __slots__ = ()

    @classmethod
    def for_training(cls, position: int, member: int) -> Self:
        """A unique name for the episode of rollout number `member` of the task at index `position`."""
        return cls(f"training-{position}-{member}~{uuid.uuid4().hex}")

    @classmethod
    def for_validation(cls, version: int) -> Self:
        return cls(f"validation-{version}~{uuid.uuid4().hex}")

    @property
    def label(self) -> str:
        """The episode's name, less its random suffix in training, so that seeds made from it repeat."""
        return self.partition("~")[0] if self.is_for_training else self

    @property
    def shared(self) -> str:
        """The episode's name without its task index and random suffix, so that later groups reuse its URL."""
        return re.sub(r"^training-\d+", "training-0", self.partition("~")[0]) + "~shared"

    @property
    def is_for_training(self) -> bool:
        return bool(re.match(r"training-\d+-\d+~", self))

    @property
    def validated_version(self) -> int | None:
        """For a validation episode, the policy version that must answer all its calls. Otherwise None."""
        found = re.match(r"validation-(\d{1,9})~", self)
        return int(found[1]) if found else None


def validation_checkpoint(version: int) -> str:
    """The name of the checkpoint that keeps a policy version for validation while training goes on."""
    return f"validating-{version}"
