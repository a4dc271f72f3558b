"""Finding Tinker runs among all runs."""

from arbor.errors import InvalidInput, NotFound
from arbor.runs.registry import Registry
from arbor.runs.tinker.record import TinkerRecord
from arbor.runs.tinker.run import TinkerRun
from arbor.sampling.models.catalog import Catalog


def tinker_records(catalog: Catalog, user: str | None) -> list[TinkerRecord]:
    """The user's Tinker runs that have started, newest first."""
    return [record for record in catalog.runs(user) if isinstance(record, TinkerRecord) and record.started]


def tinker_record(runs: Registry, run_id: str, user: str | None) -> TinkerRecord:
    if not isinstance(record := runs.record(run_id, user), TinkerRecord):
        raise NotFound(f"run {run_id} was not started through the Tinker API")
    return record


def awaits_result(runs: Registry, run_id: str, number: int, user: str | None) -> bool:
    """Whether the run has accepted this call and has no result for it. Other kinds of run have no calls."""
    return isinstance(record := runs.record(run_id, user), TinkerRecord) and record.awaits_result(number)


def live_tinker_run(runs: Registry, run_id: str, user: str | None) -> TinkerRun:
    if not isinstance(run := runs.controlled(runs.record(run_id, user)), TinkerRun):
        raise InvalidInput(f"run {run_id} is a GRPO run, which the Tinker API cannot drive")
    return run


def live_runs_of_session(runs: Registry, id_prefix: str, user: str | None) -> list[TinkerRun]:
    return [run for run in runs.living(user) if isinstance(run, TinkerRun) and run.id.startswith(id_prefix)]
