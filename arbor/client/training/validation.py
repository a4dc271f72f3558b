"""Scoring one policy version on held-out tasks, and keeping the best."""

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

BEST = "best"


async def evaluate(runner: Runner, tasks: Sequence[Any]) -> dict[str, float]:
    """One rollout of each task. If none can be scored, the first one's error is raised."""
    parts = await gather(runner.roll_out(task, 1, is_validation=True) for task in tasks)
    outcomes = [outcome for part in parts for outcome in part]
    if not (good := scored(outcomes)):
        raise next(each.error for each in outcomes if isinstance(each, Failed))
    return mean_metrics(good) | {
        "score": fmean(each.reward for each in good),
        "left_out": len(tasks) - len(good),
    }


async def keeping_the_best(run: AsyncRun, runner: Runner, tasks: Sequence[Any], every: int) -> Schedule:
    """It goes on from the evaluations and the checkpoint that the run has already."""
    scores = {
        version: each["score"] for version, each in (await run.evaluations()).items() if "score" in each
    }
    best = (await run._make(calls.checkpoint_metadata(run.job_id))).get(BEST, {}).get("score", -math.inf)

    async def validate(version: int) -> None:
        nonlocal best
        metrics = await evaluate(runner, tasks)
        # The checkpoint comes first: after an interruption, an evaluated version is not looked at again.
        if (score := metrics["score"]) >= best:
            await run.checkpoint(BEST, {"score": (best := score)})
        await run.add_evaluation(version, metrics)
        scores[version] = score
        missing = f", without {metrics['left_out']} of {len(tasks)} tasks" if metrics["left_out"] else ""
        tqdm.write(f"Step {version}: validation score {score:.3f}{missing}")

    return Schedule(every, validate, scores)
