"""Telling from a run's rewards whether its policy has collapsed, and which step was the last good one.

A policy collapses in one of two ways. Its reward *falls*, or it gets *stuck*: it stops exploring, so that
all rollouts of a task get the same partial score. The latest groups only raise a suspicion, since a few hard
tasks look the same. The tasks of the last good steps are then rolled out again, to compare like with like.
"""

import math
from collections.abc import Sequence
from statistics import fmean, pvariance
from typing import Any, NamedTuple, Self

# A judgement rests on at least this many of the latest groups, and on at most this many good ones.
_WINDOW, _REFERENCE = 8, 12
# A collapse begins before it shows, so the good step lags by at least this many steps. While a run is
# neither clearly well nor collapsed, it lags by up to the second number.
_LEAST_LAG, _MOST_LAG = 3, 12
# A suspicion that was cleared is raised again after this many steps at the earliest, doubling each time.
_FIRST_PAUSE, _LONGEST_PAUSE = 2, 8
# At up to this multiple of the default rate, a stuck policy is on a plateau that it may yet leave.
_HIGH_RATE = 2
# Getting stuck must beat chance by odds of (this / the multiple of the default rate) ** 2, and at least 2.
_RUINOUS_RATE = 40
# How many standard errors a fall must span. It is large because a long run is judged at every step.
_SURE = 3.5


class Tried(NamedTuple):
    """The rewards that one policy version got on one task, in short."""

    version: int
    task: int
    rollouts: int
    mean: float
    variance: float

    @classmethod
    def of(cls, version: int, task: int, rewards: Sequence[float]) -> Self:
        return cls(version, task, len(rewards), fmean(rewards), pvariance(rewards))

    def is_stuck(self, attainable: float) -> bool:
        return self.rollouts > 1 and not self.variance and self.mean < attainable


class Scale(NamedTuple):
    """What rewards and the rate are measured against."""

    lowest: float
    # A group whose rewards are all equal and below this is stuck.
    attainable: float
    # The run's rate over the default for its model.
    relative_rate: float


class Health:
    def __init__(self, good_step: int, reference: Sequence[Sequence[Any]] = ()) -> None:
        self.good_step = good_step
        # The last groups that were sampled up to the good step, and all that were sampled after it.
        self.reference = [Tried(*each) for each in reference]
        self._recent: list[Tried] = []
        # The highest mean reward of a window of groups.
        self._peak = -math.inf
        self._quiet_until, self._pause = 0, _FIRST_PAUSE

    def note(self, tried: Tried) -> None:
        self._recent.append(tried)
        self._move_good_step(self.good_step)

    def is_suspect(self, scale: Scale, may_advance: bool) -> bool:
        """Judge the latest groups. With `may_advance`, the good step moves up behind them if they allow."""
        if not (window := self._window()) or not self.reference:
            return False
        latest, means = window[-1].version, [each.mean for each in window]
        self._peak = max(self._peak, fmean(each.mean for each in self.reference), mean := fmean(means))
        drop, height = self._peak - mean, self._peak - scale.lowest
        has_fallen = drop > max(height / 2, 2 * math.sqrt(pvariance(means) / len(means)))
        is_sticking = _is_sticking(window, scale)
        if (has_fallen or (is_sticking and _signal_in(window) <= 1 / 3)) and latest >= self._quiet_until:
            return True
        if may_advance:
            is_well = drop <= height / 4 and not is_sticking
            self._move_good_step(
                min(window[0].version, latest - _LEAST_LAG) if is_well else latest - _MOST_LAG
            )
        return False

    def diagnose(self, again: Sequence[Sequence[float]], scale: Scale) -> str | None:
        """How the policy has collapsed, or None. `again` has new rewards for each task of `reference`."""
        latest = self._window()
        pairs = [(old, Tried.of(0, 0, new)) for old, new in zip(self.reference, again, strict=True) if new]
        if pairs and _has_fallen(pairs, scale.lowest):
            before, after = (fmean(pair[side].mean for pair in pairs) for side in (0, 1))
            return f"the reward fell from {before:.3g} to {after:.3g} on the same tasks"
        if _has_got_stuck(pairs, scale):
            return "the model stopped exploring before it had solved the tasks"
        self._peak = fmean(each.mean for each in latest)
        self._quiet_until, self._pause = (
            latest[-1].version + self._pause,
            min(2 * self._pause, _LONGEST_PAUSE),
        )
        return None

    def _window(self) -> list[Tried]:
        """The groups of the latest versions, as few as make a window. Empty if there are not enough yet."""
        recent = sorted(self._recent)
        return (
            [each for each in recent if each.version >= recent[-_WINDOW].version]
            if recent[_WINDOW - 1 :]
            else []
        )

    def _move_good_step(self, step: int) -> None:
        self.good_step = good = max(self.good_step, step)
        self.reference = [*self.reference, *(each for each in self._recent if each.version <= good)][
            -_REFERENCE:
        ]
        self._recent = [each for each in self._recent if each.version > good]


def rate_after_collapse(rate: float, default: float) -> float:
    """The default rate, but at most a third and at least a hundredth of the rate that collapsed."""
    return float(f"{max(rate / 100, min(rate / 3, default)):.2g}")


def _signal_in(groups: Sequence[Tried]) -> float:
    return fmean(each.variance > 0 for each in groups)


def _is_sticking(groups: Sequence[Tried], scale: Scale) -> bool:
    return (
        scale.relative_rate > _HIGH_RATE
        and fmean(each.is_stuck(scale.attainable) for each in groups) >= 1 / 3
    )


def _has_got_stuck(pairs: Sequence[tuple[Tried, Tried]], scale: Scale) -> bool:
    """Whether most tasks that gave a signal no longer do, beyond what shuffling their rollouts would give."""
    were_alive = [new for old, new in pairs if not old.is_stuck(scale.attainable)]
    if len(were_alive) < 2 or not _is_sticking(were_alive, scale) or _signal_in(were_alive) > 1 / 2:
        return False
    # Each task stakes half of the odds on being stuck now, at a fair price. Chance seldom multiplies them.
    odds = 1.0
    for old, new in pairs:
        if new.variance:
            odds /= 2
        elif new.is_stuck(scale.attainable) and not old.is_stuck(scale.attainable):
            odds *= (1 + 1 / _chance_of_all_alike(old, new)) / 2
    return odds >= max(2, (_RUINOUS_RATE / scale.relative_rate) ** 2)


def _chance_of_all_alike(old: Tried, new: Tried) -> float:
    """The chance that a shuffle puts all the rollouts that differ from the new ones among the old."""
    gap = (old.mean - new.mean) ** 2
    # The fewest old rollouts that must differ from the new score, to give their mean and variance.
    differing = round(old.rollouts * gap / (gap + old.variance)) if gap else 0
    rollouts = old.rollouts + new.rollouts
    return math.comb(rollouts - differing, new.rollouts) / math.comb(rollouts, new.rollouts)


def _has_fallen(pairs: Sequence[tuple[Tried, Tried]], lowest: float) -> bool:
    """Whether the reward has lost half its height, by more than shuffling each task's rollouts would give."""
    drop = sum(old.mean - new.mean for old, new in pairs)
    variance = 0.0
    for old, new in pairs:
        rollouts, weight = old.rollouts + new.rollouts, 1 / old.rollouts + 1 / new.rollouts
        squares = (
            old.rollouts * old.variance + new.rollouts * new.variance + (old.mean - new.mean) ** 2 / weight
        )
        variance += squares / (rollouts - 1) * weight
    return drop > max(sum(old.mean - lowest for old, _ in pairs) / 2, _SURE * math.sqrt(variance))
