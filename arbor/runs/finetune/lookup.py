"""Finding fine-tuning jobs among all runs."""

from collections.abc import Iterator

from arbor.errors import NotFound
from arbor.runs.finetune.record import JobRecord
from arbor.sampling.models.catalog import Catalog


def job_records(catalog: Catalog, user: str | None) -> Iterator[JobRecord]:
    """The fine-tuning jobs that the user may see, newest first."""
    return (record for record in catalog.runs(user) if isinstance(record, JobRecord))


def job_record(catalog: Catalog, job_id: str, user: str | None) -> JobRecord:
    if not isinstance(record := catalog.run(job_id, user), JobRecord):
        raise NotFound(f"there is no fine-tuning job {job_id!r}")
    return record
