"""A fine-tuning job's events. They are not stored, but derived from the job's record and its steps."""

import re
from collections.abc import Iterator

from fastapi import APIRouter

from arbor.algorithms.metrics import headline
from arbor.algorithms.updates import NOT_FINITE
from arbor.api.fine_tuning.jobs import openai_metrics
from arbor.api.fine_tuning.pages import Json, Limit, page
from arbor.api.services import Server, Services, User
from arbor.runs.finetune.lookup import job_record
from arbor.runs.finetune.record import JobRecord

router = APIRouter(prefix="/fine_tuning/jobs")

_STEPS_PER_READ = 100


@router.get("/{job_id}/events")
async def list_events(
    job_id: str, server: Server, user: User, after: str | None = None, limit: Limit = 20
) -> Json:
    run = job_record(server.catalog, job_id, user)
    named_step = re.search(r"-step-(\d{1,9})$", after or "")
    newest = min(int(named_step[1]), run.policy_version) if named_step else run.policy_version
    # The cursor `after` may name a "waiting" event, which vanishes when the wait ends, so do not look it up.
    if after and after.endswith("-waiting"):
        return page((each for each in _newest_first(run, newest, server) if each["id"] != after), None, limit)
    return page(_newest_first(run, newest, server), after, limit)


def _newest_first(run: JobRecord, newest_step: int, server: Services) -> Iterator[Json]:
    def event(
        name: str, at: float | None, message: str, level: str = "info", data: Json | None = None
    ) -> Json:
        return {
            "id": f"ftevent-{run.id}-{name}",
            "object": "fine_tuning.job.event",
            "created_at": int(at or run.created_at),
            "level": level,
            "message": message,
            "type": "metrics" if data else "message",
            "data": data or {},
        }

    if run.error:
        yield event("end", run.ended_at, f"The job failed: {run.error}", "error")
    elif not run.live:
        ending = f"succeeded, and its model is {run.id}" if run.state == "succeeded" else "was cancelled"
        yield event("end", run.ended_at, f"The job {ending}")
    elif cause := server.runs.live(run).blocked_by:
        reason = str(cause).partition("; try again")[0]
        yield event("waiting", None, f"The job waits, because {reason}", "warn")
    for last in range(newest_step, 0, -_STEPS_PER_READ):
        count = min(last, _STEPS_PER_READ)
        for each in reversed(server.database.steps(run.id, last - count, count)):
            data = each.metrics | openai_metrics(each.step, each.metrics) | {"total_steps": run.step}
            message = f"Step {each.step}/{run.step}: {headline(each.metrics)}"
            if "grad_norm" not in each.metrics:
                message += f"; {NOT_FINITE}"
            yield event(f"step-{each.step}", each.finished_at, message, data=data)
    for index, warning in reversed(list(enumerate(run.warnings))):
        yield event(f"warning-{index}", None, warning, "warn")
    rate = run.options["learning_rate"]
    yield event(
        "created", None, f"Created: {run.job.examples} examples, {run.step} steps, learning rate {rate:g}"
    )
