"""The routes under /v1/fine_tuning/jobs, which create, list and cancel jobs as OpenAI's API does."""

from collections.abc import Iterable

from fastapi import APIRouter, Request

from arbor.api.arbor_ai.names import bare_model_name
from arbor.api.fine_tuning.lines import read_lines
from arbor.api.fine_tuning.pages import Json, Limit, page
from arbor.api.fine_tuning.requests import CreateJob
from arbor.api.services import RetryKey, Server, Services, User
from arbor.protocol.disconnects import while_connected
from arbor.runs.finetune.creation import NewJob
from arbor.runs.finetune.lookup import job_record, job_records
from arbor.runs.finetune.record import JobRecord
from arbor.runs.written_turns import Line

router = APIRouter(prefix="/fine_tuning/jobs")


@router.post("")
async def create_job(
    body: CreateJob, server: Server, user: User, connection: Request, key: RetryKey = None
) -> Json:
    async def lines(file_id: str | None) -> Iterable[Line]:
        if file_id is None:
            return []
        file = server.files.find(file_id, user)
        return read_lines(file.name, await server.files.read(file), body.method_name)

    layers = body.layers(server.config.training.defaults)
    new = NewJob(
        model=bare_model_name(body.model),
        layers=layers,
        client_kind="http",
        user=user,
        retry_key=key,
        metadata=body.metadata or {},
        method=body.method_name,
        job=body.job(),
        training=await lines(body.training_file),
        validation=await lines(body.validation_file),
    )
    # Give up if the client disconnects during a slow model download, or each SDK retry would start a job.
    run = await while_connected(connection, server.runs.start(new))
    return await get_job(run.id, server, user)


@router.get("")
async def list_jobs(
    server: Server, user: User, connection: Request, after: str | None = None, limit: Limit = 20
) -> Json:
    wanted = {
        key.removeprefix("metadata[").removesuffix("]"): value
        for key, value in connection.query_params.items()
        if key.startswith("metadata[")
    }
    jobs = (run for run in job_records(server.catalog, user) if wanted.items() <= run.metadata.items())
    return page((_described(run, server) for run in jobs), after, limit)


@router.get("/{job_id}")
async def get_job(job_id: str, server: Server, user: User) -> Json:
    return _described(job_record(server.catalog, job_id, user), server)


@router.post("/{job_id}/cancel")
async def cancel_job(job_id: str, server: Server, user: User) -> Json:
    if (run := job_record(server.catalog, job_id, user)).state != "cancelled":
        await server.runs.live(run).cancel()
    return await get_job(job_id, server, user)


@router.get("/{job_id}/checkpoints")
async def list_checkpoints(
    job_id: str, server: Server, user: User, after: str | None = None, limit: Limit = 10
) -> Json:
    run = job_record(server.catalog, job_id, user)
    return page((_checkpoint(run, name, server) for name in reversed(run.listed_checkpoints)), after, limit)


def openai_metrics(step: int, metrics: dict[str, float]) -> dict[str, float]:
    names = {"train_loss": "loss", "valid_loss": "validation_loss", "full_valid_loss": "validation_loss"}
    return {"step": step} | {theirs: metrics[ours] for theirs, ours in names.items() if ours in metrics}


def _described(run: JobRecord, server: Services) -> Json:
    job, succeeded = run.job, run.state == "succeeded"
    hyperparameters = {
        "n_epochs": job.n_epochs,
        "batch_size": job.batch_size,
        "learning_rate_multiplier": job.learning_rate_multiplier,
    }
    beta = {} if job.dpo_beta is None else {"beta": job.dpo_beta}
    waiting = run.state == "starting" or (run.live and server.runs.live(run).phase.is_parked)
    return {
        "id": run.id,
        "object": "fine_tuning.job",
        "status": "queued" if waiting else run.state,
        "created_at": int(run.created_at),
        "finished_at": run.ended_at and int(run.ended_at),
        "estimated_finish": None,
        "error": run.error and {"code": "training_failed", "message": run.error, "param": None},
        "model": job.model,
        "fine_tuned_model": run.id if succeeded else None,
        "training_file": job.training_file,
        "validation_file": job.validation_file,
        "hyperparameters": hyperparameters,
        "method": {"type": run.kind, run.kind: {"hyperparameters": hyperparameters | beta}},
        "seed": run.options["seed"],
        "trained_tokens": job.tokens * job.n_epochs if succeeded else None,
        "integrations": [{"type": "wandb", "wandb": job.wandb}] if job.wandb else [],
        "metadata": run.metadata,
        "organization_id": run.owner or "arbor",
        "result_files": [],
    }


def _checkpoint(run: JobRecord, name: str, server: Services) -> Json:
    saved = run.checkpoints[name]
    (step,) = server.database.steps(run.id, saved.step - 1, 1)
    return {
        "id": f"ftckpt-{run.id}-{name}",
        "object": "fine_tuning.job.checkpoint",
        "created_at": int(saved.created_at),
        "fine_tuned_model_checkpoint": str(server.folders.checkpoint(run.id, name)),
        "fine_tuning_job_id": run.id,
        "step_number": saved.step,
        "metrics": openai_metrics(saved.step, step.metrics),
    }
