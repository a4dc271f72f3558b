"""Creating a fine-tuning job: tokenising its files, and working out its options and number of steps."""

import asyncio
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from arbor.algorithms.finetuning import Example
from arbor.config.run import LearningRates, RunOptions
from arbor.errors import InvalidInput
from arbor.protocol.encoding import pack
from arbor.protocol.tokens import DistinctLinks
from arbor.runs.checkpoints.starting_weights import StartingWeights
from arbor.runs.creation import NewRun
from arbor.runs.finetune.record import Job, JobRecord, Method
from arbor.runs.written_turns import Line
from arbor.store.datasets import Dataset
from arbor.store.folders import Folders

# The most tokens in one training or validation file. A prefix that one line's turns share counts once.
MAX_STORED_TOKENS = 250_000_000
MAX_STEPS = 10_000_000
_KEPT_CHECKPOINTS = 3


@dataclass(frozen=True, kw_only=True)
class NewJob(NewRun):
    record_type = JobRecord

    method: Method
    job: Job
    training: Iterable[Line]
    validation: Iterable[Line]

    @property
    def rates(self) -> LearningRates:
        return self.job.objective.rates

    async def prepare(self, start: StartingWeights, ranks: int, folders: Folders) -> JobRecord:
        """Tokenise and store the job's files, which can take minutes, and return the job's record."""
        training, tokens = await asyncio.to_thread(_tokenised_examples, self.training, start)
        validation, _ = await asyncio.to_thread(_tokenised_examples, self.validation, start)
        job = replace(self.job, examples=len(training), tokens=tokens)
        if job.steps > MAX_STEPS:
            raise InvalidInput(f"the job would take {job.steps:,} steps, and may take {MAX_STEPS:,}")
        start = dataclasses.replace(start, options=_options_for_job(start.options, job))
        fields = self._common_fields("ftjob", start, ranks)
        record = JobRecord(kind=self.method, job=job, step=job.steps, **fields)
        await Dataset(training, validation).write(record.id, folders)
        return record


def _options_for_job(options: RunOptions, job: Job) -> RunOptions:
    defaults = {
        "lr_scheduler_type": "linear",
        "save_steps": job.steps_per_epoch,
        "save_total_limit": _KEPT_CHECKPOINTS,
    }
    rate = options.learning_rate * job.learning_rate_multiplier
    resolved = options.model_dump(exclude_unset=True)
    return RunOptions.parse(defaults | resolved | {"learning_rate": rate, "max_steps": job.steps})


def _tokenised_examples(lines: Iterable[Line], start: StartingWeights) -> tuple[list[bytes], int]:
    """Returns a packed example for each line, and the total number of tokens that are trained on."""
    examples, trained, stored = [], 0, 0
    for line in lines:
        turns = line.tokenised(start.model, start.options)
        trained += sum(turn.completion_length for turn in turns)
        stored += DistinctLinks(turn.tokens for turn in turns).tokens
        if stored > MAX_STORED_TOKENS:
            raise InvalidInput(
                f"{line.place}: a file's replies and their prompts may have {MAX_STORED_TOKENS:,} tokens"
            )
        examples.append(pack(Example(turns)))
    return examples, trained
