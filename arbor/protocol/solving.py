"""What counts as solving a task, which is inferred from the scores, and how a task is named to users."""

import re
from collections.abc import Iterable, Mapping
from typing import Literal

# How many of a task's rollouts solved it: all, none or some.
Solved = Literal["always", "never", "mixed"]
# The lowest and the highest value seen of each named reward. `TOTAL` stands for their weighted sum.
Ranges = dict[str, tuple[float, float]]
TOTAL = ""
# How the metrics of named rewards begin.
REWARD_METRIC = "reward/"

_LABEL_CHARACTERS = 160
# A rollout solves its task with this share of full marks, so that it can miss a small bonus.
_SHARE_TO_PASS = 0.9
_PENALTY = re.compile("penal|punish", re.IGNORECASE)
_NAMED_TASKS, _NAMED_CHARACTERS = 3, 60


def named_rewards(metrics: Mapping[str, float], prefix: str = REWARD_METRIC) -> dict[str, float]:
    return {name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)}


def rewards_moved(before: Mapping[str, float], after: Mapping[str, float]) -> dict[str, tuple[float, float]]:
    """Each named reward's earlier and later mean, from the metrics of steps."""
    old, new = (named_rewards(metrics, f"client/{REWARD_METRIC}") for metrics in (before, after))
    return {name: (old[name], new[name]) for name in old if name in new}


def widened(ranges: Ranges, values: Iterable[tuple[str, float]]) -> Ranges:
    ranges = dict(ranges)
    for name, value in values:
        lowest, highest = ranges.get(name, (value, value))
        ranges[name] = min(lowest, value), max(highest, value)
    return ranges


def goals(ranges: Ranges, weights: Mapping[str, float]) -> dict[str, float]:
    """The named rewards that a model should earn, with the highest value seen. A penalty is none of them.

    One with a weight of 0 is only watched. If it looks like a share, it is often what the user cares about.
    """
    return {
        name: highest
        for name, (lowest, highest) in ranges.items()
        if name != TOTAL and not (lowest < 0 >= highest or _PENALTY.search(name))
        if weights.get(name, 1) > 0 or (weights[name] == 0 and 0 <= lowest <= highest <= 1)
    }


def stalled(moved: Mapping[str, tuple[float, float]], goals: Mapping[str, float]) -> list[str]:
    """The goals that are mostly unearned and have hardly risen. `moved` has their means, then and now."""
    return [
        name
        for name, (before, after) in moved.items()
        if name in goals and after <= min(0.5 * (full := goals[name] or 1), before + 0.05 * full)
    ]


def pass_score(ranges: Ranges, weights: Mapping[str, float]) -> float:
    """The score that solves a task. Full marks are at least 1, or 0 if the scores only ever punish.

    Otherwise a model that only ever collects partial credit would seem to solve every task.
    """
    lowest, highest = ranges.get(TOTAL, (0, 0))
    one_reward = max((weights.get(name, 1) for name in goals(ranges, weights)), default=0) or 1
    return max(attainable_score(ranges, weights), 0 if lowest < 0 >= highest else _SHARE_TO_PASS * one_reward)


def attainable_score(ranges: Ranges, weights: Mapping[str, float]) -> float:
    """Nearly the highest score seen, plus 1 for each named reward that was never earned.

    Unlike `pass_score`, it assumes nothing of the scale, so it is safe to act on.
    """
    unearned = sum(weights.get(name, 1) for name, highest in goals(ranges, weights).items() if not highest)
    full_marks = ranges.get(TOTAL, (0, 0))[1] + unearned
    return min(_SHARE_TO_PASS * full_marks, full_marks / _SHARE_TO_PASS)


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
