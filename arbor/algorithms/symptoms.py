"""Signs that a GRPO run is not learning, read from its latest steps' metrics."""

import math

from arbor.algorithms.metrics import Metrics, means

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


def symptoms(steps: list[Metrics]) -> list[str]:
    """No text holds a figure, so a symptom that lasts keeps its text and is logged only once."""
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
