"""Confidence intervals for a mean score over tasks, and for the paired difference between two models.

A task counts as one observation, however many samples it has, since samples of one task are alike.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, pvariance

from arbor.protocol.changes import Comparison

Interval = list[float]
# The lowest and the highest score that a task is taken to allow.
Scale = tuple[float, float]

# The chance that a 95% interval lies wholly above the truth. It is as likely to lie below.
_TAIL = 0.025
# A paired interval adds two imagined tasks of this weight, one won and one lost, so that a handful of tasks
# that happen to agree do not pass for certainty. The weight is the one that covers best in simulation.
_IMAGINED_WEIGHT = 0.2


def scale_of(*scores: float) -> Scale:
    """From 0 to 1, and as far beyond as any score lies."""
    return min(0, *scores), max(1, *scores)


def score_interval(scores: Sequence[float], scale: Scale = (0, 1)) -> Interval:
    """Wilson's interval, narrowed as far as the scores vary less than zeros and ones would."""
    count, lowest, span = len(scores), scale[0], scale[1] - scale[0]
    share = (fmean(scores) - lowest) / span
    variance = pvariance(scores) / span**2
    spread = min(1, variance / (share * (1 - share))) if variance and 0 < share < 1 else 1
    # The variance of zeros and ones follows from their mean. Any other is estimated, which needs Student's t.
    estimated = _students_t(_TAIL, count - 1) ** 2 * count / (count - 1) if count > 1 else 0
    width = spread / count * (spread * NormalDist().inv_cdf(_TAIL) ** 2 + (1 - spread) * estimated)
    middle, half = share + width / 2, math.sqrt(max(0, width * share * (1 - share)) + width**2 / 4)
    return [lowest + span * min(1, max(0, (middle + side * half) / (1 + width))) for side in (-1, 1)]


def difference_interval(
    differences: Sequence[float], scale: Scale = (0, 1), chosen_from: int = 1
) -> Interval:
    """For a model that was chosen as the best of several on these tasks, Bonferroni's rule widens it."""
    largest = max(map(abs, differences)) or 1
    count = len(differences) + 2 * _IMAGINED_WEIGHT
    mean = math.fsum(differences) / count
    squares = math.fsum(each**2 for each in differences) + 2 * _IMAGINED_WEIGHT * largest**2
    error = math.sqrt(max(0, squares / count - mean**2) / count)
    half = _students_t(_TAIL / chosen_from, max(1, len(differences) - 1)) * error
    return [max(mean - half, scale[0] - scale[1]), min(mean + half, scale[1] - scale[0])]


def verdict_of(interval: Interval) -> Comparison:
    return "better" if interval[0] > 0 else "worse" if interval[1] < 0 else "unclear"


def _students_t(tail: float, freedom: int) -> float:
    """The value that Student's t exceeds with the chance `tail`. Clients are installed without SciPy."""
    if freedom == 1:
        return 1 / math.tan(math.pi * tail)
    if freedom == 2:
        return (1 - 2 * tail) / math.sqrt(2 * tail * (1 - tail))
    # The Cornish-Fisher expansion around the normal quantile, in powers of 1 / freedom.
    z = -NormalDist().inv_cdf(tail)
    terms = [
        z,
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    ]
    return float(sum(term / freedom**power for power, term in enumerate(terms)))
