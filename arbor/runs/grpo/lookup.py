"""Finding GRPO runs among all runs."""

from arbor.errors import InvalidInput
from arbor.runs.grpo.run import GrpoRun
from arbor.runs.registry import Registry
from arbor.store.records import RunRecord


def live_grpo_run(runs: Registry, record: RunRecord) -> GrpoRun:
    if not isinstance(run := runs.controlled(record), GrpoRun):
        raise InvalidInput(f"run {record.id} is driven through the Tinker API, and takes no groups")
    return run
