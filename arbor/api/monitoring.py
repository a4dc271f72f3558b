"""The routes for watching a server: Prometheus metrics at /metrics, and its subprocesses at /v1/processes."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from arbor.api.runs import quick_json
from arbor.api.services import Server, User
from arbor.monitoring.prometheus import Collector

router = APIRouter()


@router.get("/metrics")
async def metrics(server: Server, user: User) -> Response:
    runs = list(server.catalog.runs(user))
    live_states = {run.id: run.state for run in server.runs.living(user)}
    collector = Collector(server.sampler, runs, server.processes.visible_to(user), live_states)
    return Response(generate_latest(collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@router.get("/v1/processes")
async def list_processes(server: Server, user: User, job_id: str | None = None) -> Response:
    run_id = job_id and server.runs.record(job_id, user).id
    return quick_json({"data": server.processes.visible_to(user, run_id)})
