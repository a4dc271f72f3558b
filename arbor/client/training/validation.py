"""Scoring one policy version on held-out tasks, and keeping the best."""

import hashlib
import json
import logging
import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from tqdm.auto import tqdm

from arbor.client import calls
from arbor.client.async_client import AsyncRun
from arbor.client.threads import gather
from arbor.client.training.loop import Schedule
from arbor.client.training.outcomes import Failed, mean_metrics, scored
from arbor.client.training.runner import Runner

log = logging.getLogger("arbor")

BEST = "best"


async def evaluate(runner: Runner, tasks: Sequence[Any]) -> tuple[dict[str, float], float]:
    """Rolls each task out once. If none can be scored, the first one's error is raised.

    Returns the metrics, and a score to rank versions by, which failing on hard tasks cannot raise.
    """
    parts = await gather(runner.roll_out(task, 1, is_validation=True) for task in tasks)
    outcomes = [outcome for part in parts for outcome in part]
    if not (good := scored(outcomes)):
        raise next(each.error for each in outcomes if isinstance(each, Failed))
    rewards, left_out = [each.reward for each in good], len(tasks) - len(good)
    metrics = mean_metrics(good) | {"score": fmean(rewards), "left_out": left_out}
    return metrics, fmean(rewards + [min(0, *rewards)] * left_out)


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

    async def validate(version: int) -> None:
        metrics, rank = await evaluate(runner, tasks)
        # The checkpoint comes first: after an interruption, an evaluated version is not looked at again.
        if rank >= best.get("score", -math.inf):
            best.update(score=rank, validation=digest)
            await run.checkpoint(BEST, best)
        await run.add_evaluation(version, metrics)
        scores[version] = metrics["score"]
        missing = f", without {metrics['left_out']} of {len(tasks)} tasks" if metrics["left_out"] else ""
        mark = ", the best so far" if rank == best["score"] else ""
        tqdm.write(f"Step {version}: validation score {scores[version]:.3f}{missing}{mark}")

    return Schedule(every, validate, scores)


def _digest(tasks: Sequence[Any]) -> str:
    """Of what JSON can say of them, since another object's text may differ from process to process."""
    text = json.dumps(list(tasks), skipkeys=True, default=lambda task: type(task).__name__)
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
