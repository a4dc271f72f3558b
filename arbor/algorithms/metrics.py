"""Helpers that filter, average and format the metrics of training steps."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

Metrics = dict[str, float]
# The most metrics that a client may post with one group or evaluation.
MAX_METRICS = 64

_HEADLINE = ("reward", "teacher_kl", "loss", "validation_loss")


def finite(metrics: Metrics) -> Metrics:
    """Drop NaN and infinity, which JSON cannot carry."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def means(rows: Iterable[Metrics]) -> Metrics:
    """Each metric's mean over the rows that have it."""
    columns = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            columns[name].append(value)
    return {name: fmean(column) for name, column in columns.items()}


def headline(metrics: Metrics) -> str:
    """A training step's main metrics and its duration in one short line, for logs and events."""
    parts = [f"{name.replace('_', ' ')} {metrics[name]:.4g}" for name in _HEADLINE if name in metrics]
    return ", ".join([*parts, f"{metrics['step_seconds']:.1f} s"])
