"""What counts as solving a task, which is inferred from the scores, and how a task is named to users."""

import re
from collections.abc import Iterable, Mapping
from typing import Literal

# How many of a task's rollouts solved it: all, none or some.
Solved = Literal["always", "never", "mixed"]
# The lowest and the highest value seen of each named reward. `TOTAL` stands for their weighted sum.
Ranges = dict[str, tuple[float, float]]
TOTAL = ""

# How the warnings begin that say why a run's groups have no signal.
NO_SIGNAL_CAUSES = ("the tasks are too", "most rollouts are older")
_LABEL_CHARACTERS = 160
# A rollout solves its task with this share of full marks, so that it can miss a small bonus.
_SHARE_TO_PASS = 0.9
_PENALTY = re.compile("penal|punish", re.IGNORECASE)
_NAMED_TASKS, _NAMED_CHARACTERS = 3, 60


def widened(ranges: Ranges, values: Iterable[tuple[str, float]]) -> Ranges:
    ranges = dict(ranges)
    for name, value in values:
        lowest, highest = ranges.get(name, (value, value))
        ranges[name] = min(lowest, value), max(highest, value)
    return ranges


def goals(ranges: Ranges, weights: Mapping[str, float]) -> dict[str, float]:
    """The named rewards that a model should earn, with the highest value seen. A penalty is none of them."""
    return {
        name: highest
        for name, (lowest, highest) in ranges.items()
        if name != TOTAL and weights.get(name, 1) > 0 and not (lowest < 0 >= highest or _PENALTY.search(name))
    }


def stalled(moved: Mapping[str, tuple[float, float]], goals: Mapping[str, float]) -> list[str]:
    """The goals that are mostly unearned and have hardly risen. `moved` has their means, then and now."""
    return [
        name
        for name, (before, after) in moved.items()
        if name in goals and after <= min(0.5 * (full := goals[name] or 1), before + 0.05 * full)
    ]


def pass_score(ranges: Ranges, weights: Mapping[str, float]) -> float:
    """The score that solves a task.

    Full marks are the highest score seen, plus 1 for each reward that was never earned, and at least 1.
    Otherwise a model that only ever collects partial credit would seem to solve every task.
    """
    wanted = goals(ranges, weights)
    unearned = sum(weights.get(name, 1) for name, highest in wanted.items() if not highest)
    least = max((weights.get(name, 1) for name in wanted), default=1)
    return _SHARE_TO_PASS * max(ranges.get(TOTAL, (0, 0))[1] + unearned, least)


def one_line(text: str, characters: int = _LABEL_CHARACTERS) -> str:
    """The start of a user's text, without line breaks, or control characters that a terminal would obey."""
    line = " ".join(text[: 10 * characters].split())
    line = line if len(line) <= characters else f"{line[: characters - 3]}..."
    return "".join(character if character.isprintable() else "?" for character in line)


def some_of(labels: Iterable[str]) -> str:
    """A few tasks' labels, for a message."""
    quoted = [f'"{one_line(label, _NAMED_CHARACTERS)}"' for label in labels]
    more = len(quoted) - _NAMED_TASKS
    return ", ".join(quoted[:_NAMED_TASKS]) + (f" and {more} more" if more > 0 else "")
