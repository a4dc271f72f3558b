"""The kinds of run, and the type of record that each has. Reading a storage needs nothing more."""

import msgspec

from arbor.runs.finetune.record import JobRecord
from arbor.runs.grpo.record import GrpoRecord
from arbor.runs.tinker.record import TinkerRecord
from arbor.store.records import RunRecord

KINDS: dict[str, type[RunRecord]] = {
    "grpo": GrpoRecord,
    "tinker": TinkerRecord,
    "supervised": JobRecord,
    "dpo": JobRecord,
}


class _StoredKind(msgspec.Struct):
    kind: str


def decode_record(stored: bytes) -> RunRecord:
    return msgspec.json.decode(stored, type=KINDS[msgspec.json.decode(stored, type=_StoredKind).kind])
