"""How a run is doing on each of its tasks."""

from collections import Counter
from dataclasses import dataclass
from zlib import crc32

from arbor.algorithms.rewards import total_rewards
from arbor.algorithms.rollouts import Group


@dataclass(frozen=True)
class Standing:
    """What a task's latest group says of it."""

    task: str
    highest: float
    # Whether the group's rollouts all got the same reward, and so taught nothing.
    is_flat: bool
    # A digest of the last reply that most of the group's rollouts ended with, if there is one.
    reply: int | None


def standing_after(group: Group) -> Standing | None:
    """None if the group has no task or no reward."""
    if not (group.task and (rewards := total_rewards(group.rollouts))):
        return None
    endings = Counter(crc32(each.samples[-1].turn.completion.tobytes()) for each in group.rollouts)
    ((reply, count),) = endings.most_common(1)
    is_flat = bool(group.skipped) and len(rewards) > 1 and min(rewards) == max(rewards)
    return Standing(group.task, max(rewards), is_flat, reply if 2 * count > len(group.rollouts) else None)
