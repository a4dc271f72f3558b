"""`arbor delete`: deletes runs or a checkpoint through the running server, or on disk if none runs."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

import typer
from rich.filesize import decimal

from arbor.cli.stored_runs import StoredRuns
from arbor.client.client import Client
from arbor.config.server import ServerConfig
from arbor.errors import ArborError, InvalidInput, NotFound, RunNotEnded
from arbor.protocol.run_state import RunState
from arbor.runs.checkpoints.index import CheckpointIndex
from arbor.runs.deletion import Deleter
from arbor.runs.journal import Journal
from arbor.runs.kinds import decode_record
from arbor.store.folders import size_on_disk
from arbor.store.presence import server_url
from arbor.store.records import RunRecord
from arbor.store.storage import Storage


class _OnServer:
    def __init__(self, client: Client) -> None:
        self._client = client

    def cancel(self, run_id: str) -> None:
        self._client.get_run(run_id).cancel()

    def delete(self, run_id: str, checkpoint: str | None) -> int:
        run = self._client.get_run(run_id)
        return run.delete() if checkpoint is None else run.delete_checkpoint(checkpoint)


class _InStorage:
    def __init__(self, storage: Storage, max_snapshots: int) -> None:
        self._max_snapshots = max_snapshots
        self._database, self._folders = storage.database, storage.folders

    def cancel(self, run_id: str) -> None:
        self._journal(run_id).end("cancelled")

    def delete(self, run_id: str, checkpoint: str | None) -> int:
        deleter, journal = Deleter(self._database, self._folders), self._journal(run_id)
        before = size_on_disk(folder := self._folders.run(run_id))
        if checkpoint is None:
            asyncio.run(deleter.delete_run(journal.record))
        else:
            index = CheckpointIndex(journal, self._database, self._folders, self._max_snapshots)
            asyncio.run(deleter.delete_checkpoint(journal.record, index, checkpoint))
        return before - size_on_disk(folder)

    def _journal(self, run_id: str) -> Journal:
        if not (record := self._database.run(run_id)):
            raise NotFound(f"there is no run {run_id!r}")
        return Journal(record, self._database)


def delete(
    wanted: list[str],
    checkpoint: str | None,
    cancel: bool,
    url: str | None,
    load_config: Callable[[], ServerConfig],
) -> None:
    if cancel and checkpoint is not None:
        raise InvalidInput("--cancel is for deleting whole runs, and does not go with --checkpoint")
    with ExitStack() as opened:
        runs: _OnServer | _InStorage
        if url := url or server_url((config := load_config()).storage_path):
            client = opened.enter_context(Client(url))
            ids, runs = _ids_of(wanted, client.list_runs()), _OnServer(client)
        else:
            # The names are checked first, since opening a storage upgrades it, which a typo must not do.
            ids = _ids_of(wanted, StoredRuns(config.storage_path).records)
            storage = Storage(config.storage_path, config.limits, decode_record, config.database_path)
            runs = _InStorage(opened.enter_context(closing(storage)), config.limits.snapshots)
        for run_id in ids:
            try:
                freed = runs.delete(run_id, checkpoint)
            except ArborError as refusal:
                if refusal.code != RunNotEnded.code:
                    raise
                if not cancel:
                    raise RunNotEnded(
                        f"run {run_id} has not ended; add --cancel to end and delete it"
                    ) from None
                runs.cancel(run_id)
                freed = runs.delete(run_id, None)
            what = run_id if checkpoint is None else f"the checkpoint {checkpoint} of {run_id}"
            typer.echo(f"Deleted {what}, which frees {decimal(freed)}")


def _ids_of(wanted: list[str], runs: Sequence[RunState | RunRecord]) -> list[str]:
    """The ids of the runs that the user named, newest first, since a run may be built on an older one."""
    ids = [run.job_id if isinstance(run, RunState) else run.id for run in runs]
    chosen = set()
    for text in wanted:
        named = {run_id: run for run_id, run in zip(ids, runs, strict=True) if run.name == text}
        # Prefer live or trained runs: one that ended before any training step gave up its name for reuse.
        holders = [each for each, run in named.items() if run.step or run.ended_at is None]
        if not (found := [text] if text in ids else holders or list(named)):
            raise NotFound(f"there is no run {text!r}; give a whole id or name")
        if len(found) > 1:
            raise InvalidInput(f"{len(found)} runs are named {text!r}; give an id: {', '.join(found)}")
        chosen.add(found[0])
    return [run_id for run_id in ids if run_id in chosen]
