"""The kinds of run. Only this table, and each kind's own folder, tell them apart."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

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


@dataclass(frozen=True)
class Kind:
    record: type[RunRecord]
    # Makes the live run from a record of this kind.
    run: Callable[[Any, RunContext, Model | None], LiveRun]


KINDS = {
    "grpo": Kind(GrpoRecord, GrpoRun),
    "tinker": Kind(TinkerRecord, TinkerRun),
    "supervised": Kind(JobRecord, JobRun),
    "dpo": Kind(JobRecord, JobRun),
}


class _StoredKind(msgspec.Struct):
    kind: str


def decode_record(stored: bytes) -> RunRecord:
    return msgspec.json.decode(stored, type=KINDS[msgspec.json.decode(stored, type=_StoredKind).kind].record)
