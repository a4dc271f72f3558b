"""What is asked of a new run, and the record and files that it starts with."""

import asyncio
import re
import time
import uuid
from dataclasses import dataclass, field
from typing import Any

from arbor.config.run import RunOptions
from arbor.runs.facilities import Facilities
from arbor.runs.job_plans import JobOrder, plan_job
from arbor.runs.origins import Origin
from arbor.store.records import Kind, RunRecord


@dataclass(frozen=True)
class NewRun:
    model: str
    options: RunOptions
    dialect: str
    warnings: list[str]
    user: str | None
    retry_key: str | None
    kind: Kind = "grpo"
    # For a client that chooses it.
    id: str | None = None
    metadata: dict[str, Any] = field(default_factory=dict)
    order: JobOrder | None = None


async def prepare(new: NewRun, origin: Origin, shared: Facilities) -> RunRecord:
    """Writes the run's files. Its record is for the caller to store."""
    plan = await asyncio.to_thread(plan_job, new.order, origin) if new.order else None
    options = plan.options if plan else origin.options
    prefix = re.sub(r"[^A-Za-z0-9]+", "-", f"{'ftjob' if plan else 'grpo'}-{options.suffix}-")
    record = RunRecord(
        id=new.id or prefix + uuid.uuid4().hex[:12],
        model=origin.model.name,
        options=options.model_dump(),
        created_at=time.time(),
        dialect=new.dialect,
        kind=new.kind,
        job=plan.job if plan else None,
        metadata=new.metadata,
        owner=new.user,
        retry_key=new.retry_key,
        revision=origin.model.revision(),
        ranks=shared.layout.ranks,
        earlier_steps=origin.earlier_steps,
        step=plan.job.steps if plan else 0,
        saved_step=0 if origin.checkpoint else None,
        warnings=new.warnings + (options if plan else new.options).warnings() + origin.warnings,
    )
    await origin.copy_for(record.id, shared.storage.folders)
    if plan:
        await plan.dataset.write(record.id, shared.storage.folders)
    return record
