"""Training a GRPO run's steps, each once all its groups have arrived, and training them again on request."""

import time
from functools import partial

from arbor.algorithms import grpo
from arbor.algorithms.rollouts import Group
from arbor.algorithms.updates import StepResult
from arbor.errors import ArborError, ProcessFailed, as_arbor_error
from arbor.runs.checkpoints.index import SNAPSHOT_SECONDS
from arbor.runs.grpo.record import GrpoJournal
from arbor.runs.learner import Learner
from arbor.runs.requests import RebuildRequest
from arbor.store.records import Checkpoint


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
        commit = partial(self._journal.add_trained_step, groups=groups)
        await self._publisher.publish_step(metrics, result.changed_weights, commit)
        for warning in result.warnings:
            self._journal.warn(warning)

    async def _train(self, step: int, groups: list[Group], rate: float | None = None) -> StepResult:
        record = self._journal.record
        options = record.options_at(step).model_copy(update={} if rate is None else {"learning_rate": rate})
        return await self._trainer.compute(
            grpo.train_step, groups, step, options, record.ranks, record.earlier_steps
        )

    async def _rebuild(self, request: RebuildRequest) -> None:
        """A failure is the caller's alone, unless the trainer has died: then `Recovery` tries again."""
        try:
            await self._train_again(request.rate if request.retrains else None)
            if request.snapshot:
                snapshot = Checkpoint(
                    0, time.time(), snapshot=True, expires_at=time.time() + SNAPSHOT_SECONDS
                )
                await self._saver.save(request.snapshot, snapshot, optimizer=False)
            else:
                await self._go_on_from_rebuilt(request)
        except ProcessFailed:
            raise
        except (ArborError, OSError) as error:
            request.error = as_arbor_error(error)
        request.done = True
        self._journal.changes.notify()

    async def _train_again(self, rate: float | None) -> None:
        """Replay up to the run's good step. With a `rate`, train the later steps too, at that rate."""
        record = self._journal.record
        assert record.good_step is not None
        saved = self._folders.oldest_state(record)
        await self._trainer.reset(saved, like=saved)
        for step in range(record.oldest_saved_step + 1, record.good_step + 1):
            await self._train(step, await self._journal.groups_of(step))
        if rate is not None:
            for step in range(record.good_step + 1, record.policy_version + 1):
                await self._train(step, await self._journal.groups_of(step), rate)

    async def _go_on_from_rebuilt(self, request: RebuildRequest) -> None:
        """Publish the trainer's weights as a step of their own. Nothing has changed until that commits."""
        await self._saver.write_state(self._journal.record.policy_version + 1)
        commit = partial(self._journal.add_rebuilt_step, request=request)
        await self._publisher.publish_step({}, True, commit)
        await self._saver.discard_unused_states()
