"""Signs that a GRPO run is not learning, read from its latest steps' metrics."""

import math

from arbor.algorithms.metrics import Metrics, means
from arbor.config.run import RunOptions

# Symptoms are judged on this many of the latest steps, and never on fewer.
WINDOW = 8
# Slow rollouts arrive late, so samples may exceed `max_staleness` by this many steps without a warning.
_USUAL_DELAY = 2

_NO_SIGNAL = (
    "most groups carry no signal, and are skipped. The task may be too hard or too easy, "
    "the groups too small, or the reward too coarse"
)
_TRUNCATED = (
    "most completions are truncated, so rewards judge unfinished text. "
    "Raise max_tokens or max_completion_length"
)
_OLD = (
    "samples are old when they are trained (see sample_age), so they come from another policy than the one "
    "that learns from them. Post samples sooner, or set max_sample_age"
)
_LEFT_OUT = (
    "most rollouts are older than max_sample_age, and are left out (see stale_items). "
    "Post them sooner, or raise max_sample_age"
)
_DISAGREEMENT = (
    "the sampler and the trainer disagree on logprobs, which distorts the gradient. Lower the learning rate, "
    "train on newer samples (see sample_age), or sample without penalties and response_format"
)
_COLLAPSE = (
    "entropy has collapsed: the model says nearly the same every time, and no longer explores. "
    "Unless the reward is as high as it can be, raise the temperature or lower the learning rate"
)


def symptoms(steps: list[Metrics], options: RunOptions) -> list[str]:
    """Warnings that a run is not learning. Their texts are constant, so that repeats can be dropped."""
    if len(steps) < WINDOW:
        return []
    mean = means(steps)
    staleness = 1 if options.max_staleness is None else options.max_staleness
    left_out = mean.get("stale_items", 0) > mean["items"]
    # No warning about old samples if the user limits their age, or trains on single replies rewarded late.
    expects_old_samples = options.max_sample_age is not None or options.baseline == "running"
    found = {
        _LEFT_OUT: left_out,
        _NO_SIGNAL: mean["skipped_groups"] >= 0.8 * mean["groups"] and not left_out,
        _TRUNCATED: mean.get("truncated_fraction", 0) > 0.5,
        _OLD: not expects_old_samples and mean.get("sample_age", 0) > staleness + _USUAL_DELAY,
        _DISAGREEMENT: mean.get("logprob_gap", 0) > 0.1,
        _COLLAPSE: mean.get("entropy", math.inf) < 0.05,
    }
    return [symptom for symptom, present in found.items() if present]
