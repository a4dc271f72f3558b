"""What an episode's name tells the server.

Arbor's client names a training episode `LABEL~ID`, and one that measures fixed weights `WEIGHTS~DRAW~ID`.
A draw is a task's number, and that of the sample if the task has several. Equal draws get equal seeds.
"""

import re
import uuid
from dataclasses import dataclass
from typing import Self

# The `model` that means a run's first helper, even at the address of an episode's policy.
HELPER_MODEL = "arbor-helper"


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
    def for_measuring(cls, weights: str, task: int, samples: int) -> list[Self]:
        """A name for each sample of a task. `weights` comes from `validation_of` or `trial_checkpoint`."""
        draws = [f"{task}-{sample}" for sample in range(samples)] if samples > 1 else [str(task)]
        return [cls(f"{weights}~{draw}~{uuid.uuid4().hex}") for draw in draws]

    @property
    def draw(self) -> str | None:
        found = re.fullmatch(r"(?:validation|trial)-\d+~([\d-]+)~\w+", self)
        return found[1] if found else None

    @property
    def is_one_of_several(self) -> bool:
        """Whether the episode is one of several rollouts of a task, which should differ."""
        return self.is_for_training or "-" in (self.draw or "")

    @property
    def for_all_samples(self) -> str:
        """The name of an episode that draws all the samples of this measured episode's task in one call."""
        return re.sub(r"~(\d+)-\d+~", r"~\1~", self)

    @property
    def label(self) -> str:
        """The episode's name, less its random suffix in training, so that seeds made from it repeat."""
        return self.partition("~")[0] if self.is_for_training else self

    @property
    def shared(self) -> str:
        """The episode's name without its task index and random suffix, so that later groups reuse its URL."""
        start = re.sub(r"^training-\d+", "training-0", self.partition("~")[0])
        return f"{start}~0~shared" if self.draw else f"{start}~shared"

    @property
    def is_for_training(self) -> bool:
        return bool(re.match(r"training-\d+-\d+~", self))

    @property
    def validated_version(self) -> int | None:
        """For a validation episode, the policy version that must answer all its calls. Otherwise None."""
        found = re.match(r"validation-(\d{1,9})~", self)
        return int(found[1]) if found else None

    def checkpoint_at(self, version: int) -> str | None:
        """The checkpoint that answers the episode while its run is at `version`. None: the run itself."""
        if self.validated_version is not None and self.validated_version < version:
            return validation_checkpoint(self.validated_version)
        return self.partition("~")[0] if self.draw and re.match("trial-[1-9]", self) else None


def validation_of(version: int) -> str:
    return f"validation-{version}"


def trial_checkpoint(number: int) -> str:
    """The name of the weights that a trial of rates has trained. Number 0 stands for the run's own."""
    return f"trial-{number}"


def validation_checkpoint(version: int) -> str:
    """The name of the checkpoint that keeps a policy version for validation while training goes on."""
    return f"validating-{version}"
