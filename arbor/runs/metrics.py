"""Reading steps' metrics: in a line, on average, and for signs of a run that is not learning."""

import math
from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

Metrics = dict[str, float]

# Symptoms are judged on this many of the latest steps, and never on fewer.
WINDOW = 8

_NO_SIGNAL = (
    "most groups carry no signal, and are skipped. The task may be too hard or too easy, "
    "the groups too small, or the reward too coarse"
)
_TRUNCATED = (
    "most completions are truncated, so rewards judge unfinished text. "
    "Raise max_tokens or max_completion_length"
)
_DISAGREEMENT = (
    "the sampler and the trainer disagree on logprobs, which distorts the gradient. Lower max_staleness "
    "or the learning rate, post samples sooner, or sample without penalties and response_format"
)
_COLLAPSE = (
    "entropy has collapsed: the model says nearly the same every time, and no longer explores. "
    "Unless the reward is as high as it can be, raise the temperature or lower the learning rate"
)

_HEADLINE = ("reward", "loss", "validation_loss")


def finite(metrics: Metrics) -> Metrics:
    """JSON has no others."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def means(rows: Iterable[Metrics]) -> Metrics:
    """Each over the rows that have it."""
    columns = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            columns[name].append(value)
    return {name: fmean(column) for name, column in columns.items()}


def headline(metrics: Metrics) -> str:
    parts = [f"{name.replace('_', ' ')} {metrics[name]:.4g}" for name in _HEADLINE if name in metrics]
    return ", ".join([*parts, f"{metrics['step_seconds']:.1f} s"])


def symptoms(steps: list[Metrics]) -> list[str]:
    """Of a GRPO run with these latest steps. No text has a figure in it, so each is told once."""
    if len(steps) < WINDOW:
        return []
    mean = means(steps)
    found = {
        _NO_SIGNAL: mean["skipped_groups"] >= 0.8 * mean["groups"],
        _TRUNCATED: mean["truncated_fraction"] > 0.5,
        _DISAGREEMENT: mean.get("logprob_gap", 0) > 0.1,
        _COLLAPSE: mean.get("entropy", math.inf) < 0.05,
    }
    return [symptom for symptom, present in found.items() if present]
