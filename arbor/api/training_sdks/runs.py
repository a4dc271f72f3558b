"""Starting and finding the runs that the Tinker and Loops SDKs drive, and their checkpoints."""

from typing import Any

from arbor.api.services import Services
from arbor.api.training_sdks.futures import Futures, SdkResult
from arbor.errors import InvalidInput
from arbor.runs.tinker.lookup import live_tinker_run
from arbor.runs.tinker.record import SHARED_OPTIONS
from arbor.runs.tinker.run import NewTinkerRun, TinkerRun
from arbor.store.records import Checkpoint, ClientKind, RunRecord
from arbor.store.tinker_paths import TinkerPath


def start_run(
    run_id: str,
    model: str,
    options: dict[str, Any],
    metadata: dict[str, Any],
    client_kind: ClientKind,
    server: Services,
    futures: Futures,
    user: str | None,
) -> str:
    """Start a run in the background, and return the id under which its start can be polled."""
    shared = server.config.training.defaults.model_dump(include=SHARED_OPTIONS, exclude_unset=True)
    new = NewTinkerRun(
        model=model,
        layers={"request": options, "server": shared},
        # The run expects heartbeats from its Tinker session, whose id starts the run's. Loops sends none.
        holder=run_id.partition(":")[0] if client_kind == "tinker" else None,
        client_kind=client_kind,
        user=user,
        retry_key=run_id,
        id=run_id,
        metadata=metadata,
    )

    async def start() -> SdkResult:
        return {"model_id": (await server.runs.start(new)).id}

    return futures.start(user, run_id, start)


async def require_base_model(name: str, server: Services, user: str | None) -> None:
    if (await server.catalog.find(name, user)).adapter:
        raise InvalidInput(f"{name} is an adapter; use create_training_client_from_state")


def driven_run(server: Services, run_id: str, user: str | None, client_kind: ClientKind) -> TinkerRun:
    """Find a live run. Tinker cannot use a run of Loops, or the reverse: they number calls differently."""
    if (run := live_tinker_run(server.runs, run_id, user)).record.client_kind != client_kind:
        raise InvalidInput(f"run {run_id} takes calls only from the {run.record.client_kind} SDK")
    return run


def name_to_save(address: TinkerPath, server: Services) -> str:
    for part in (address.label, address.name):
        server.folders.checkpoint(address.run_id, part)  # This raises for an invalid name.
    return address.name


def use_checkpoint(address: TinkerPath, server: Services, user: str | None) -> Checkpoint:
    """Find a checkpoint to sample from. If it is a sampling client's temporary one, postpone its expiry."""
    run, checkpoint = server.catalog.checkpoint(address, user)
    if checkpoint.snapshot:
        server.runs.checkpoints(run).renew_snapshot(address.name)
    return checkpoint


def run_to_load(
    address: TinkerPath, optimizer: bool, server: Services, user: str | None, base_model: str | None = None
) -> RunRecord:
    source, _ = server.catalog.checkpoint(address, user)
    if optimizer and address.kind != "weights":
        raise InvalidInput(f"{address} holds no optimizer; only save_state keeps one")
    if base_model and base_model not in (source.model, source.metadata["base_model"]):
        raise InvalidInput(f"{address} was trained on {source.model}, not on {base_model}")
    return source
