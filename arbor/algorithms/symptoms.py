"""Signs that a GRPO run is not learning, read from its latest steps' metrics and its latest tasks."""

import math
from collections import Counter
from dataclasses import dataclass

from arbor.algorithms.metrics import Metrics, means
from arbor.algorithms.standings import Standing
from arbor.config.run import RunOptions
from arbor.protocol.solving import rewards_moved, some_of, stalled

# Symptoms are judged on this many of the latest steps, and of the latest tasks.
WINDOW, LATEST_TASKS = 8, 32
# Before a window is full, only what holds of at least this many groups or tasks is reported.
_FEWEST_GROUPS = 8
# Slow rollouts arrive late, so samples may exceed `max_staleness` by this many steps without a warning.
_USUAL_DELAY = 2

_NO_SIGNAL = (
    "most groups carry no signal, and are skipped. Some tasks may be too hard and others too easy, "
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


@dataclass(frozen=True, kw_only=True)
class Evidence:
    options: RunOptions
    # The metrics of the first few steps under these options, and of the latest.
    first_steps: list[Metrics]
    steps: list[Metrics]
    tasks: list[Standing]
    pass_score: float
    # The highest value seen of each named reward that the model should earn.
    goals: dict[str, float]


def symptoms(evidence: Evidence, earlier: list[str]) -> list[str]:
    """Warnings that a run is not learning. One that lasts keeps its `earlier` text, so it is shown once."""
    if evidence.options.off_policy:
        return []  # The rollouts are another policy's, and so tell nothing of this one.
    found = [_lack_of_signal(evidence), _same_reply(evidence)]
    if len(evidence.steps) >= WINDOW:
        found += [*_of_metrics(evidence), _stalled_reward(evidence)]
    by_headline = {text.partition(":")[0]: text for text in earlier}
    return [by_headline.get(text.partition(":")[0], text) for text in found if text]


def _of_metrics(evidence: Evidence) -> list[str]:
    mean, options = means(evidence.steps), evidence.options
    mastered = sum(each.is_flat and each.highest >= evidence.pass_score for each in evidence.tasks)
    is_solved = mastered > 0.8 * len(evidence.tasks)
    staleness = 1 if options.max_staleness is None else options.max_staleness
    # No warning about old samples if the user limits their age, or trains on single replies rewarded late.
    expects_old_samples = options.max_sample_age is not None or options.baseline == "running"
    found = {
        _LEFT_OUT: _are_most_too_old(mean),
        _TRUNCATED: mean.get("truncated_fraction", 0) > 0.5,
        _OLD: not expects_old_samples and mean.get("sample_age", 0) > staleness + _USUAL_DELAY,
        _DISAGREEMENT: mean.get("logprob_gap", 0) > 0.1,
        _COLLAPSE: mean.get("entropy", math.inf) < 0.05 and not is_solved,
    }
    return [symptom for symptom, present in found.items() if present]


def _are_most_too_old(mean: Metrics) -> bool:
    return mean.get("stale_items", 0) > mean["items"]


def _lack_of_signal(evidence: Evidence) -> str | None:
    mean, steps = means(evidence.steps), len(evidence.steps)
    groups, skipped = mean["groups"] * steps, mean["skipped_groups"] * steps
    if (
        _are_most_too_old(mean)
        or groups < _FEWEST_GROUPS
        or skipped < (0.8 if steps >= WINDOW else 1) * groups
    ):
        return None
    flat = [each for each in evidence.tasks if each.is_flat]
    easy = [each.task for each in flat if each.highest >= evidence.pass_score]
    hard = [each.task for each in flat if each.highest < evidence.pass_score]
    if len(easy) > 3 * len(hard):
        return (
            f"the tasks are too easy: every rollout scores {evidence.pass_score:g} or more on "
            f"{some_of(easy)}, so there is nothing to learn from them. Add harder ones, or stop here"
        )
    if len(hard) > 3 * len(easy):
        return (
            f"the tasks are too hard: all rollouts get the same score, short of {evidence.pass_score:g}, on "
            f"{some_of(hard)}. Check the reward, give partial credit, add easier tasks, or fine-tune first"
        )
    return _NO_SIGNAL


def _same_reply(evidence: Evidence) -> str | None:
    """Only unsolved tasks count, since a classifier rightly gives one label to many."""
    unsolved = [each for each in evidence.tasks if each.reply and each.highest < evidence.pass_score]
    if len(evidence.tasks) < _FEWEST_GROUPS or not unsolved:
        return None
    ((reply, count),) = Counter(each.reply for each in unsolved).most_common(1)
    if count < 0.4 * len(evidence.tasks):
        return None
    tasks = some_of(each.task for each in unsolved if each.reply == reply)
    return (
        f"the model gives the same reply to different tasks: {count} of the last {len(evidence.tasks)} got "
        f"one that solves none of them, among them {tasks}. Check whether the reward pays for it"
    )


def _stalled_reward(evidence: Evidence) -> str | None:
    of_all = rewards_moved(means(evidence.first_steps), means(evidence.steps[WINDOW // 2 :]))
    moved = {name: of_all[name] for name in evidence.goals if name in of_all}
    saturated = [name for name, (_, now) in moved.items() if now >= 0.9 * (evidence.goals[name] or 1)]
    flat = stalled(moved, evidence.goals)
    if not (saturated and flat):
        return None
    unsolved = some_of(each.task for each in evidence.tasks if each.highest < evidence.pass_score)
    return (
        f"one reward is saturated while another stays flat: the model collects {saturated[0]}, and makes no "
        f"progress on {flat[0]}. It may have settled for partial credit{unsolved and f', as on {unsolved}'}"
    )
