"""A fine-tuning job: a run that works through a file by itself, and then ends."""

import random
import time
from functools import cached_property, lru_cache, partial

from arbor.errors import InvalidInput
from arbor.runs.learner import Learner, Task
from arbor.runs.run import Run
from arbor.runs.tuning import Tuning
from arbor.runs.updates import Outcome
from arbor.store.datasets import Dataset, unpack
from arbor.store.records import Checkpoint, Job

_SKIPS_IN_A_ROW = 3


class JobLearner(Learner):
    _checkpoints_hold_optimizer = False
    _dataset: Dataset

    @cached_property
    def _job(self) -> Job:
        assert self._journal.record.job
        return self._journal.record.job

    @cached_property
    def _tuning(self) -> Tuning:
        return Tuning(self._call, self._id, self._job.beta)

    def _next_task(self) -> Task | None:
        record = self._journal.record
        if record.policy_version == record.step:
            return partial(self._persist, self._finish) if record.live else None
        return super()._next_task()

    async def _advance(self) -> None:
        await self._persist(self._train)

    async def _replay(self) -> None:
        self._dataset = await Dataset.read(self._id, self._folders)
        for step in self._journal.record.unsaved_steps:
            await self._learn(step)

    async def _train(self) -> None:
        if self._job.beta is not None and unpack(self._dataset.training[:1])[0].reference_logprobs is None:
            await self._score_references()
        step, started = self._journal.record.policy_version + 1, time.monotonic()
        outcome = await self._learn(step)
        if not outcome.changed_weights and self._has_diverged(step):
            raise InvalidInput("its gradients are no longer finite; lower the learning rate")
        metrics = outcome.metrics | {"train_seconds": time.monotonic() - started}
        if self._dataset.validation and step % self._job.steps_per_epoch == 0:
            async with self.policy.pool.lending_memory():
                metrics |= await self._tuning.validate(self._dataset.validation)
        metrics["epoch"] = step / self._job.steps_per_epoch
        await self._publish(metrics, step == self._journal.record.step, self._journal.add_step)
        for warning in outcome.warnings:
            self._journal.warn(warning)

    def _has_diverged(self, skipped_step: int) -> bool:
        database = self._shared.storage.database
        earlier = database.steps(self._id, skipped_step - _SKIPS_IN_A_ROW, _SKIPS_IN_A_ROW)
        return sum("grad_norm" not in each.metrics for each in earlier) + 1 == _SKIPS_IN_A_ROW

    async def _score_references(self) -> None:
        async with self.policy.pool.lending_memory():
            parts = self._dataset.training, self._dataset.validation
            self._dataset = Dataset(*[await self._tuning.with_references(part) for part in parts])
        await self._dataset.write(self._id, self._folders)

    async def _learn(self, step: int) -> Outcome:
        epoch, place = divmod(step - 1, self._job.steps_per_epoch)
        size, order = self._job.batch_size, _order(self._job.examples, self._options.seed, epoch)
        batch = [self._dataset.training[index] for index in order[place * size : (place + 1) * size]]
        async with self.policy.pool.lending_memory():
            return await self._tuning.train(batch, step, self._options)

    async def _finish(self) -> None:
        await self._saver.keep("final", Checkpoint(self._journal.record.step, time.time()))
        self._journal.update(state="succeeded")


@lru_cache(maxsize=8)
def _order(examples: int, seed: int, epoch: int) -> list[int]:
    # Of `random`'s results, only these are promised to be the same in every Python.
    chance = random.Random(f"{seed}:{epoch}")
    return sorted(range(examples), key=lambda _: chance.random())


class JobRun(Run):
    _learner_class = JobLearner
