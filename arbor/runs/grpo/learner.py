"""Training a GRPO run's steps, each once all its groups have arrived."""

import time
from functools import partial

from arbor.algorithms import grpo
from arbor.algorithms.rollouts import Group
from arbor.algorithms.symptoms import WINDOW, symptoms
from arbor.algorithms.updates import StepResult
from arbor.runs.grpo.record import GrpoJournal
from arbor.runs.learner import Learner


class GrpoLearner(Learner):
    _journal: GrpoJournal

    async def _advance(self) -> None:
        await self._recovery.retry(self._train_and_publish)

    async def _replay(self) -> None:
        for step in self._journal.record.unsaved_steps:
            await self._train(step, await self._journal.groups_of(step))

    async def _train_and_publish(self) -> None:
        step, started = self._journal.record.policy_version + 1, time.monotonic()
        groups = await self._journal.groups_of(step)
        result = await self._train(step, groups)
        metrics = result.metrics | {"train_seconds": time.monotonic() - started}
        commit = partial(
            self._journal.add_trained_step,
            groups=groups,
            symptoms=symptoms([*self._journal.latest_metrics(WINDOW - 1), metrics], self._options),
        )
        await self._publisher.publish_step(metrics, result.changed_weights, commit)
        for warning in result.warnings:
            self._journal.warn(warning)

    async def _train(self, step: int, groups: list[Group]) -> StepResult:
        record = self._journal.record
        return await self._trainer.compute(
            grpo.train_step, groups, step, self._options, record.ranks, record.earlier_steps
        )
