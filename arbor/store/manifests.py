"""What a checkpoint's folder says of itself, in `arbor.json`."""

from pathlib import Path
from typing import Any

import msgspec

from arbor.errors import InvalidInput
from arbor.protocol.filenames import MANIFEST_FILE
from arbor.store.records import RunRecord

CHECKPOINT_FORMAT = 1


class Manifest(msgspec.Struct):
    format: int
    job_id: str
    base_model: str
    step: int
    # The steps that earlier runs trained, if the checkpoint's run resumed one of theirs.
    earlier_steps: int = 0
    # The commit or fingerprint of the base model that the checkpoint was trained from.
    revision: str | None = None
    # Whether a run that starts from the checkpoint takes over its optimizer and schedule.
    resumable: bool = True
    # The run options that a run takes over when it resumes the checkpoint.
    options: dict[str, Any] = {}
    # The run's metadata at this step, such as its place in the data. A run that resumes begins with it.
    metadata: dict[str, Any] = {}


def write_manifest(folder: Path, run: RunRecord) -> None:
    """Write `arbor.json`, with the run's facts, into a checkpoint that the trainer has saved."""
    manifest = Manifest(
        CHECKPOINT_FORMAT,
        run.id,
        run.model,
        run.policy_version,
        run.earlier_steps,
        run.revision,
        run.resumable,
        run.options_to_resume,
        run.trained_metadata,
    )
    (folder / MANIFEST_FILE).write_bytes(msgspec.json.encode(manifest))


def read_manifest(folder: Path) -> Manifest | None:
    if not (folder / MANIFEST_FILE).is_file():
        return None
    fields = msgspec.json.decode((folder / MANIFEST_FILE).read_bytes())
    if fields["format"] > CHECKPOINT_FORMAT:
        raise InvalidInput(f"{folder} has checkpoint format {fields['format']}, from a newer Arbor")
    return msgspec.convert(fields, Manifest)
