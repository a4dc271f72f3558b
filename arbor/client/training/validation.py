"""Scoring one policy version on held-out tasks, and keeping the best."""

import hashlib
import json
import logging
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tqdm.auto import tqdm

from arbor.client import calls
from arbor.client.async_client import AsyncRun
from arbor.client.threads import gather
from arbor.client.training.loop import Validation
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
    text = (
        text
        if isinstance(text, str)
        else json.dumps(text, skipkeys=True, ensure_ascii=False, default=_text_of)
    )
    return f"{number}. {' '.join(text.split())[:_LABEL_CHARACTERS]}".encode(errors="replace").decode()


async def keeping_the_best(run: AsyncRun, runner: Runner, tasks: Sequence[Any], every: int) -> Validation:
    """It goes on from the evaluations and the checkpoint that the run has already."""
    evaluations, digest = await run.evaluations(), _digest(tasks)
    best = (await run._make(calls.checkpoint_metadata(run.job_id))).get(BEST, {})
    scores = {
        version: each["score"]
        for version, each in evaluations.items()
        if "score" in each and version >= best.get("validated_since", 0)
    }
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
            best.update(score=rank, validation=digest, validated_since=min([version, *scores]))
            await run.checkpoint(BEST, best)
        await run.add_evaluation(version, metrics, evaluation.answers)
        scores[version] = metrics["score"]
        missing = f", without {metrics['left_out']} of {len(tasks)} tasks" if metrics["left_out"] else ""
        mark = ", the best so far" if rank == best["score"] else ""
        tqdm.write(f"Step {version}: validation score {scores[version]:.3f}{missing}{mark}")

    return Validation(every, validate, scores)


def _digest(tasks: Sequence[Any]) -> str:
    text = json.dumps(list(tasks), skipkeys=True, default=_words_of)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _words_of(value: object) -> list[str]:
    """Of an object's text or, if it has none of its own, of its attributes. Sorted, as a set is not."""
    has_text = type(value).__repr__ is not object.__repr__
    return sorted(re.findall(r"\w+", _text_of(value if has_text else getattr(value, "__dict__", value))))


def _text_of(value: object) -> str:
    """Without addresses, which differ from process to process."""
    return re.sub(r" at 0x[0-9A-Fa-f]+", "", repr(value))
