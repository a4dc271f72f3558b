"""Finding GRPO runs among all runs."""

from arbor.errors import InvalidInput, NotFound
from arbor.runs.grpo.record import GrpoRecord
from arbor.runs.grpo.run import GrpoRun
from arbor.runs.registry import Registry
from arbor.sampling.models.catalog import Catalog
from arbor.store.records import RunRecord


def newest_grpo_record(catalog: Catalog, user: str | None) -> GrpoRecord:
    """The user's newest GRPO run that did not fail to start."""
    for record in catalog.runs(user):
        if isinstance(record, GrpoRecord) and (record.started or record.live):
            return record
    raise NotFound("there is no run yet; call initialize first")


def live_grpo_run(runs: Registry, record: RunRecord) -> GrpoRun:
    if not isinstance(run := runs.controlled(record), GrpoRun):
        raise InvalidInput(f"run {record.id} is driven through the Tinker API, and takes no groups")
    return run
