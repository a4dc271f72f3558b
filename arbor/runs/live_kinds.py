"""The class of live run for each type of record."""

from collections.abc import Callable
from typing import Any

from arbor.runs.context import RunContext
from arbor.runs.finetune.record import JobRecord
from arbor.runs.finetune.run import JobRun
from arbor.runs.grpo.record import GrpoRecord
from arbor.runs.grpo.run import GrpoRun
from arbor.runs.run import LiveRun
from arbor.runs.tinker.record import TinkerRecord
from arbor.runs.tinker.run import TinkerRun
from arbor.sampling.models.model import Model
from arbor.store.records import RunRecord

LIVE_RUNS: dict[type[RunRecord], Callable[[Any, RunContext, Model | None], LiveRun]] = {
    GrpoRecord: GrpoRun,
    TinkerRecord: TinkerRun,
    JobRecord: JobRun,
}
