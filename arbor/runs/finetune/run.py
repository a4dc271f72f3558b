"""A live fine-tuning job. Unlike other runs it takes no work from clients, since its data is fixed."""

from arbor.runs.context import RunContext
from arbor.runs.finetune.learner import JobLearner
from arbor.runs.finetune.record import JobRecord
from arbor.runs.journal import Journal
from arbor.runs.run import LiveRun
from arbor.sampling.models.model import Model


class JobRun(LiveRun):
    def __init__(self, record: JobRecord, context: RunContext, model: Model | None) -> None:
        super().__init__(Journal(record, context.database), context, model)

    def _new_learner(self, model: Model, context: RunContext) -> JobLearner:
        return JobLearner(self._journal, self._requests, model, self.options, context)

    async def served_model(self) -> None:
        """A live job serves no model. Its weights can be sampled only after it has succeeded."""
