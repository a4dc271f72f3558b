"""Scoring one policy version on held-out tasks."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from arbor.client.bodies import PostedAnswers
from arbor.client.evaluation.measure import text_of
from arbor.client.rollouts.outcomes import Failed, Outcome, Scored, mean_metrics, scored
from arbor.client.rollouts.runner import RolloutRunner
from arbor.client.rollouts.scores import total
from arbor.protocol.gathering import gather_or_cancel

_KEPT_ANSWERS, _LABEL_CHARACTERS = 64, 160


@dataclass(frozen=True)
class Measurement:
    metrics: dict[str, float]
    # The rollouts and scores of the first few tasks, which are stored for the dashboard.
    answers: PostedAnswers
    # The score that a failed task gets in this measurement.
    failure_score: float


async def evaluate(runner: RolloutRunner, tasks: Sequence[Any], version: int) -> Measurement:
    """Rolls each task out once. Every task counts, so that failing on hard ones cannot raise a score."""
    outcomes = await gather_or_cancel(runner.validate(task, version) for task in tasks)
    good, failed = scored(outcomes), [each for each in outcomes if isinstance(each, Failed)]
    if not good and (
        broken := [each for each in failed if each.why not in ("timed_out", "overflowed", "unparsed")]
    ):
        raise broken[0].error
    failure_score = runner.scoring.failure_score([total(each.feedback) or 0 for each in good])

    def score_of(outcome: Outcome) -> float:
        return total(outcome.feedback) or 0 if isinstance(outcome, Scored) else failure_score

    metrics = [each.metrics for each in good]
    names = {name for each in metrics for name in each if name.startswith("reward/")}
    of_a_failure = {name: min(0, *(each.get(name, 0) for each in metrics)) for name in names}
    answers = {
        _label(number, task): (outcome.rollout, score_of(outcome))
        for number, task, outcome in zip(range(1, _KEPT_ANSWERS + 1), tasks, outcomes, strict=False)
        if outcome.rollout
    }
    of_failures = [of_a_failure | each.metrics for each in failed]
    overall = {"score": fmean(map(score_of, outcomes)), "failed": len(failed)}
    return Measurement(mean_metrics(metrics + of_failures) | overall, answers, failure_score)


def _label(number: int, task: Any) -> str:
    """A name for a task that is the same at each evaluation: its number and the start of its last message."""
    text = task.get("prompt", task) if isinstance(task, Mapping) else task
    if isinstance(text, list) and text and isinstance(text[-1], Mapping):
        text = text[-1].get("content", text)
    if not isinstance(text, str):
        text = json.dumps(text, skipkeys=True, ensure_ascii=False, default=text_of)
    return f"{number}. {' '.join(text.split())[:_LABEL_CHARACTERS]}".encode(errors="replace").decode()
