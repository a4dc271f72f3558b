"""Validating policy versions beside training, and keeping the best."""

import asyncio
import logging
import math
import time
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tqdm.auto import tqdm

from arbor.client.bodies import PostedAnswers
from arbor.client.evaluation.identity import what_differs
from arbor.client.evaluation.measurement import Measurement, earned, failures_in, measure, task_means
from arbor.client.rollouts.runner import RolloutRunner
from arbor.client.rollouts.scores import failure_score_among
from arbor.client.run import AsyncRun
from arbor.client.tasks.labels import label_of
from arbor.errors import ArborError, StorageFull
from arbor.protocol.episodes import validation_checkpoint
from arbor.protocol.evaluations import TaskScores, best_version
from arbor.protocol.gathering import cancel_all

log = logging.getLogger("arbor")

BEST = "best"
# Training pauses this long for a validation. A slower one continues from a checkpoint while training runs.
_PATIENCE_SECONDS = 5
_POLL_SECONDS = 0.05
# The dashboard gets the answers to this many tasks of each validation.
_KEPT_ANSWERS = 64


@dataclass(frozen=True)
class ValidationPlan:
    """What to validate on. A version is validated at the start, after `every` steps, and at the end."""

    tasks: Sequence[Any]
    every: int
    # A digest of the tasks, settings and code that decide a validation score.
    measure: str
    # The name under which a version is saved if it is the best so far. None saves nothing.
    name_for_best: Callable[[int], str | None] = lambda _: BEST
    # Training tasks that are also scored at each validation, as the metric `training_score`.
    training_tasks: Sequence[Any] = ()


class Validator:
    def __init__(
        self, run: AsyncRun, runner: RolloutRunner, plan: ValidationPlan, trains_adapter: bool
    ) -> None:
        self._run, self._runner, self._plan, self._trains_adapter = run, runner, plan, trains_adapter
        # The validation score of each policy version.
        self.scores: dict[int, float] = {}
        # The name of the checkpoint with the best validation score.
        self.best: str | None = None
        self.best_version: int | None = None
        self._metrics: dict[int, dict[str, float]] = {}
        # The score for a failed task. All policy versions share it, so that their means stay comparable.
        self._failure_score = math.inf
        self._series = uuid.uuid4().hex[:12]
        self._under_way: dict[int, asyncio.Task[None]] = {}
        self._begun: set[int] = set()
        # The versions that were saved as checkpoints, so that training can go on while they are validated.
        self._set_aside: set[int] = set()
        # Held while a checkpoint is saved, so the record of saved and best versions cannot change meanwhile.
        self._saving = asyncio.Lock()

    async def take_up(self) -> None:
        """Load the scores and the best checkpoint of an earlier call, if it measured in the same way."""
        checkpoints = {each["name"]: each for each in await self._run._list("checkpoints")}
        if best := checkpoints.get(BEST):
            await self._take_up_best(best["step"], best["metadata"])
        for name, saved in checkpoints.items():
            if name != validation_checkpoint(version := saved["step"]):
                continue
            if saved["metadata"].get("measure") == self._plan.measure and version not in self.scores:
                self._set_aside.add(version)
                self._begin(version)
            else:
                await self._run.delete_checkpoint(name)

    async def _take_up_best(self, version: int, metadata: dict[str, Any]) -> None:
        if metadata.get("measure") != self._plan.measure:
            await self._run.checkpoint(earlier := f"{BEST}-{version}", metadata, copy_of=BEST)
            await self._run.delete_checkpoint(BEST)
            cause = what_differs(self._plan.measure, metadata.get("measure"))
            log.warning("Arbor: %s, so its scores begin afresh. The old best is kept as %s", cause, earlier)
            return
        self._series, self.best, self.best_version = metadata["series"], BEST, version
        self._metrics = {
            each["policy_version"]: each["metrics"]
            for each in await self._run._list("evaluations")
            if each["series"] == self._series and "score" in each["metrics"]
        }
        self.scores = {each: metrics["score"] for each, metrics in self._metrics.items()}
        self._failure_score = min(
            each.get("failure_score", math.inf) for each in [{}, *self._metrics.values()]
        )
        if version not in self.scores:  # The script died before it stored the best checkpoint's score.
            await self._store(version, metadata["metrics"])
        self._begun.update(self.scores)

    def is_due(self, step: int, last_step: int) -> bool:
        is_first = not self._begun
        return step not in self._begun and (is_first or step % self._plan.every == 0 or step >= last_step)

    async def begin(self, version: int, is_last: bool) -> None:
        """Start validating a version, and return when training may go on to the next."""
        task, began = self._begin(version), time.monotonic()
        while not task.done() and (is_last or not self._may_go_on_beside(began)):
            await asyncio.wait([task], timeout=_POLL_SECONDS)
        async with self._saving:
            if not task.done():
                await self._set_version_aside(version)
        if version not in self._set_aside:
            await task

    def raise_any_failure(self) -> None:
        for version, task in list(self._under_way.items()):
            if task.done():
                self._under_way.pop(version).result()

    async def finish(self) -> None:
        await asyncio.gather(*self._under_way.values())

    async def cancel(self) -> None:
        await cancel_all(self._under_way.values())

    async def abandon_after(self, step: int) -> None:
        """Stop validating versions that were undone. A collapsed model rambles, which can take very long."""
        async with self._saving:
            undone = [each for each, task in self._under_way.items() if each > step and not task.done()]
            await cancel_all([self._under_way.pop(version) for version in undone])
            for version in self._set_aside.intersection(undone):
                await self._run.delete_checkpoint(validation_checkpoint(version))

    def _begin(self, version: int) -> asyncio.Task[None]:
        self._begun.add(version)
        self._under_way[version] = asyncio.create_task(self._validate(version))
        return self._under_way[version]

    def _may_go_on_beside(self, began: float) -> bool:
        """Whether training may resume during a slow validation. Without LoRA, only if few tasks are left."""
        is_slow = time.monotonic() - began > _PATIENCE_SECONDS
        return is_slow and (
            self._trains_adapter or self._runner.only_stragglers_validate(len(self._plan.tasks))
        )

    async def _set_version_aside(self, version: int) -> None:
        """Save a version as a checkpoint to validate on. If the disk is full, training waits instead."""
        try:
            await self._run.checkpoint(validation_checkpoint(version), {"measure": self._plan.measure})
            self._set_aside.add(version)
        except ArborError as error:
            if error.code != StorageFull.code:
                raise

    async def _validate(self, version: int) -> None:
        plan = self._plan
        if plan.training_tasks:
            tasks = (await measure(self._runner, plan.training_tasks, version)).tasks
            score = fmean(task_means(tasks, self._failure_score_of(tasks)))
            await self._run.add_evaluation(version, {"training_score": score}, series=self._series)
            tqdm.write(f"Step {version}: training score {score:.3f}")
        evaluation = await measure(self._runner, plan.tasks, version) if plan.tasks else None
        async with self._saving:
            aside = validation_checkpoint(version) if version in self._set_aside else None
            if evaluation:
                await self._keep(version, evaluation, aside)
            if aside:
                await self._run.delete_checkpoint(aside)

    def _failure_score_of(self, tasks: TaskScores) -> float:
        return failure_score_among(earned(tasks), self._runner.scoring.fixed_failure_score)

    async def _keep(self, version: int, evaluation: Measurement, aside: str | None) -> None:
        self._failure_score = min(self._failure_score, self._failure_score_of(evaluation.tasks))
        for earlier, metrics in list(self._metrics.items()):
            if metrics.get("failure_score", -math.inf) > self._failure_score:
                await self._store(earlier, self._with_failures_alike(metrics, metrics["failure_score"]))
        means, failed = task_means(evaluation.tasks, self._failure_score), failures_in(evaluation.tasks)
        score, best = fmean(means), self.best_version
        metrics = evaluation.metrics | {"score": score, "failed": failed}
        if failed:
            metrics["failure_score"] = self._failure_score
        is_best = best is None or best_version({best: self.scores[best], version: score}) == version
        # The checkpoint is saved first, with the metrics, so the evaluation can be stored after a crash.
        if is_best and (name := self._plan.name_for_best(version)):
            found = {"score": score, "metrics": metrics}
            await self._run.checkpoint(
                name, found | {"measure": self._plan.measure, "series": self._series}, copy_of=aside
            )
            self.best = name
        self.best_version = version if is_best else best
        answers = {
            label_of(index, self._plan.tasks[index]): (rollout, means[index])
            for index, rollout in enumerate(evaluation.rollouts[:_KEPT_ANSWERS])
            if rollout
        }
        await self._store(version, metrics, answers, evaluation.tasks)
        failures = f", with {failed} of {len(self._plan.tasks)} tasks failed" if failed else ""
        tqdm.write(
            f"Step {version}: validation score {score:.3f}{failures}{', the best so far' if is_best else ''}"
        )

    def _with_failures_alike(self, metrics: dict[str, float], given: float) -> dict[str, float]:
        """Recompute a mean score in which failed tasks counted as `given`, with the current failure score."""
        drop = (given - self._failure_score) * metrics["failed"] / len(self._plan.tasks)
        return metrics | {"score": metrics["score"] - drop, "failure_score": self._failure_score}

    async def _store(
        self,
        version: int,
        metrics: dict[str, float],
        answers: PostedAnswers | None = None,
        tasks: TaskScores | None = None,
    ) -> None:
        await self._run.add_evaluation(version, metrics, answers, series=self._series, _task_scores=tasks)
        self._metrics[version], self.scores[version] = metrics, metrics["score"]
