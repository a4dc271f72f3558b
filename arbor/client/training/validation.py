"""Scoring one policy version on held-out tasks, and keeping the best."""

import hashlib
import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tqdm.auto import tqdm

from arbor.client import calls
from arbor.client.async_client import AsyncRun
from arbor.client.threads import gather
from arbor.client.training.loop import Schedule
from arbor.client.training.outcomes import Failed, Scored, mean_metrics, scored
from arbor.client.training.runner import Runner
from arbor.client.training.scores import total

log = logging.getLogger("arbor")

BEST = "best"
_KEPT_ANSWERS, _LABEL_CHARACTERS = 64, 160


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    # A score to rank versions by, which failing on hard tasks cannot raise.
    rank: float
    # To the first tasks.
    answers: calls.Answers


async def evaluate(runner: Runner, tasks: Sequence[Any]) -> Evaluation:
    """Rolls each task out once. If none can be scored, the first one's error is raised."""
    parts = await gather(runner.roll_out(task, 1, is_validation=True) for task in tasks)
    outcomes = [outcome for part in parts for outcome in part]
    if not (good := scored(outcomes)):
        raise next(each.error for each in outcomes if isinstance(each, Failed))
    left_out = len(tasks) - len(good)
    rewards = [total(each.feedback) or 0 for each in good]
    metrics = mean_metrics(each.metrics for each in good) | {"score": fmean(rewards), "left_out": left_out}
    answers = {
        _label(number, task): (outcome.rollout, total(outcome.feedback) or 0)
        for number, task, outcome in zip(range(1, _KEPT_ANSWERS + 1), tasks, outcomes, strict=False)
        if isinstance(outcome, Scored) and outcome.rollout
    }
    return Evaluation(metrics, fmean(rewards + [min(0, *rewards)] * left_out), answers)


def _label(number: int, task: Any) -> str:
    """The same at each version. A prompt's last message says most about a task."""
    text = task.get("prompt", task) if isinstance(task, Mapping) else task
    if isinstance(text, list) and text and isinstance(text[-1], Mapping):
        text = text[-1].get("content", text)
    text = text if isinstance(text, str) else _as_json(text, ensure_ascii=False)
    return f"{number}. {' '.join(text.split())[:_LABEL_CHARACTERS]}".encode(errors="replace").decode()


async def keeping_the_best(run: AsyncRun, runner: Runner, tasks: Sequence[Any], every: int) -> Schedule:
    """It goes on from the evaluations and the checkpoint that the run has already."""
    evaluations, digest = await run.evaluations(), _digest(tasks)
    scores = {version: each["score"] for version, each in evaluations.items() if "score" in each}
    best = (await run._make(calls.checkpoint_metadata(run.job_id))).get(BEST, {})
    if best and best.get("validation") != digest:
        log.warning(
            "Arbor: the validation tasks have changed, so earlier scores are not compared with new ones"
        )
        best, scores = {}, {}
    elif scores and not best:
        log.warning("Arbor: the checkpoint best was deleted, so the next one is the best from here on only")

    async def validate(version: int) -> None:
        evaluation = await evaluate(runner, tasks)
        metrics, rank = evaluation.metrics, evaluation.rank
        # The checkpoint comes first: after an interruption, an evaluated version is not looked at again.
        if rank >= best.get("score", -math.inf):
            best.update(score=rank, validation=digest)
            await run.checkpoint(BEST, best)
        await run.add_evaluation(version, metrics, evaluation.answers)
        scores[version] = metrics["score"]
        missing = f", without {metrics['left_out']} of {len(tasks)} tasks" if metrics["left_out"] else ""
        mark = ", the best so far" if rank == best["score"] else ""
        tqdm.write(f"Step {version}: validation score {scores[version]:.3f}{missing}{mark}")

    return Schedule(every, validate, scores)


def _digest(tasks: Sequence[Any]) -> str:
    return hashlib.blake2b(_as_json(list(tasks)).encode(), digest_size=8).hexdigest()


def _as_json(value: Any, ensure_ascii: bool = True) -> str:
    """Of another object only the type is given, since its text may differ from process to process."""
    return json.dumps(
        value, skipkeys=True, ensure_ascii=ensure_ascii, default=lambda each: type(each).__name__
    )
