"""Storing and listing a run's evaluations."""

from typing import Annotated

from fastapi import APIRouter, Response
from pydantic import Field

from arbor.api.grpo import MAX_METRICS
from arbor.api.runs import quick_json
from arbor.api.services import Server, User
from arbor.config.run import NonNegativeInt
from arbor.config.section import Section
from arbor.errors import InvalidInput

router = APIRouter(prefix="/runs/{job_id}/evaluations")

MetricName = Annotated[str, Field(min_length=1, max_length=100)]


class NewEvaluation(Section):
    policy_version: NonNegativeInt
    metrics: Annotated[dict[MetricName, float], Field(min_length=1)]


@router.post("")
async def add_evaluation(job_id: str, body: NewEvaluation, server: Server, user: User) -> Response:
    """The metrics join those that the version has, even after the run's end."""
    run, table = server.runs.record(job_id, user), server.database.evaluations
    if body.policy_version > run.policy_version:
        raise InvalidInput(f"policy_version: run {run.id} has only reached {run.policy_version}")
    if len(metrics := table.metrics(run.id, body.policy_version) | body.metrics) > MAX_METRICS:
        raise InvalidInput(f"metrics: an evaluation may have {MAX_METRICS}")
    return quick_json(table.put(run.id, body.policy_version, metrics))


@router.get("")
async def list_evaluations(job_id: str, server: Server, user: User) -> Response:
    return quick_json({"data": server.database.evaluations.of_run(server.runs.record(job_id, user).id)})
