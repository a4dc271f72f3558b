"""Training a fine-tuning job, with one batch of its examples in each step."""

import asyncio
import time
from collections.abc import Iterator
from typing import cast

from arbor.algorithms import finetuning
from arbor.algorithms.finetuning import Example
from arbor.algorithms.updates import StepResult, TrainablePolicy
from arbor.errors import InvalidInput
from arbor.protocol.encoding import pack
from arbor.runs.finetune.record import Job, JobRecord
from arbor.runs.learner import Learner
from arbor.store.datasets import Dataset, unpack_examples

# A job has diverged when this many steps in a row have had no finite gradient.
_SKIPS_IN_A_ROW = 3
# The examples in each batch when a whole file is scored, for validation or for reference logprobs.
_SCORING_BATCH = 64


class JobLearner(Learner):
    _dataset: Dataset

    @property
    def _job(self) -> Job:
        return cast(JobRecord, self._journal.record).job

    async def _advance(self) -> None:
        await self._recovery.retry(self._train_and_publish)

    async def _replay(self) -> None:
        self._dataset = await Dataset.read(self._id, self._folders)
        for step in self._journal.record.unsaved_steps:
            await self._train(step)

    async def _train_and_publish(self) -> None:
        if self._job.objective.needs_reference and await asyncio.to_thread(self._lacks_reference_logprobs):
            self._dataset = await self._trainer.compute(self._with_reference_logprobs)
            await self._dataset.write(self._id, self._folders)
        step, started = self._journal.record.policy_version + 1, time.monotonic()
        result = await self._train(step)
        if not result.changed_weights and self._has_diverged():
            raise InvalidInput("its gradients are no longer finite; lower the learning rate")
        metrics = result.metrics | {"train_seconds": time.monotonic() - started}
        if self._dataset.validation and step % self._job.steps_per_epoch == 0:
            batches = _batches(self._dataset.validation)
            metrics |= await self._trainer.compute(finetuning.validate, self._job.objective, batches)
        metrics["epoch"] = step / self._job.steps_per_epoch
        is_last = step == self._journal.record.step
        await self._publisher.publish_step(metrics, is_last, self._journal.add_step)
        for warning in result.warnings:
            self._journal.warn(warning)

    def _lacks_reference_logprobs(self) -> bool:
        return unpack_examples(self._dataset.training[:1])[0].reference_logprobs is None

    def _has_diverged(self) -> bool:
        """After a step without a finite gradient, whether the steps just before it had none either."""
        earlier = self._journal.metrics_after(
            self._journal.record.policy_version - _SKIPS_IN_A_ROW + 1, _SKIPS_IN_A_ROW - 1
        )
        return sum("grad_norm" not in metrics for metrics in earlier) == _SKIPS_IN_A_ROW - 1

    async def _with_reference_logprobs(self, policy: TrainablePolicy) -> Dataset:
        async def score(examples: list[bytes]) -> list[bytes]:
            return [
                pack(example)
                for batch in _batches(examples)
                for example in await finetuning.with_reference_logprobs(policy, self._job.objective, batch)
            ]

        return Dataset(await score(self._dataset.training), await score(self._dataset.validation))

    async def _train(self, step: int) -> StepResult:
        batch = await asyncio.to_thread(self._batch, step)
        objective = self._job.objective
        return await self._trainer.compute(finetuning.train_step, objective, batch, step, self._options)

    def _batch(self, step: int) -> list[Example]:
        epoch, position = divmod(step - 1, self._job.steps_per_epoch)
        order = finetuning.epoch_order(self._job.examples, self._options.seed, epoch)
        start = position * self._job.batch_size
        indices = order[start : start + self._job.batch_size]
        return unpack_examples(self._dataset.training[index] for index in indices)


def _batches(examples: list[bytes]) -> Iterator[list[Example]]:
    for start in range(0, len(examples), _SCORING_BATCH):
        yield unpack_examples(examples[start : start + _SCORING_BATCH])
