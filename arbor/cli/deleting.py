"""`arbor delete`: through the server that holds the storage or, if none does, in the storage itself."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import typer
from rich.filesize import decimal

from arbor.cli.stored_runs import StoredRuns
from arbor.client import Client
from arbor.config.server import ServerConfig
from arbor.errors import InvalidInput, NotFound
from arbor.runs.deletion import Deleter
from arbor.runs.journal import Journal
from arbor.runs.kinds import decode_record
from arbor.store.folders import size_on_disk
from arbor.store.storage import Storage, server_url


class _OnServer:
    def __init__(self, client: Client) -> None:
        self._client = client

    def names(self) -> dict[str, str | None]:
        return {state.job_id: state.name for state in self._client.list_runs()}

    def cancel(self, run_id: str) -> None:
        self._client.get_run(run_id).cancel()

    def delete(self, run_id: str, checkpoint: str | None) -> int:
        run = self._client.get_run(run_id)
        return run.delete() if checkpoint is None else run.delete_checkpoint(checkpoint)


class _InStorage:
    def __init__(self, storage: Storage) -> None:
        self._database, self._folders = storage.database, storage.folders

    def names(self) -> dict[str, str | None]:
        return {run.id: run.name for run in self._database.runs()}

    def cancel(self, run_id: str) -> None:
        if (journal := self._journal(run_id)).record.live:
            journal.end("cancelled")

    def delete(self, run_id: str, checkpoint: str | None) -> int:
        deleter, journal = Deleter(self._database, self._folders), self._journal(run_id)
        before = size_on_disk(folder := self._folders.run(run_id))
        asyncio.run(
            deleter.delete_run(journal.record)
            if checkpoint is None
            else deleter.delete_checkpoint(journal, checkpoint)
        )
        return before - size_on_disk(folder)

    def _journal(self, run_id: str) -> Journal:
        record = self._database.run(run_id)
        assert record
        return Journal(record, self._database)


def delete(
    wanted: list[str],
    checkpoint: str | None,
    cancel: bool,
    url: str | None,
    config: Callable[[], ServerConfig],
) -> None:
    if cancel and checkpoint is not None:
        raise InvalidInput("--cancel is for deleting whole runs, and does not go with --checkpoint")
    with _runs(url, config) as runs:
        names = runs.names()
        # All are looked up before any is deleted. The newest go first, since they may be built on older ones.
        ids = {_id_of(text, names) for text in wanted}
        for run_id in filter(ids.__contains__, names):
            if cancel:
                runs.cancel(run_id)
            what = run_id if checkpoint is None else f"the checkpoint {checkpoint} of {run_id}"
            typer.echo(f"Deleted {what}, which frees {decimal(runs.delete(run_id, checkpoint))}")


def _id_of(text: str, names: dict[str, str | None]) -> str:
    found = [text] if text in names else [run_id for run_id, name in names.items() if name == text]
    if not found:
        raise NotFound(f"there is no run {text!r}; give a whole id or name")
    if len(found) > 1:
        raise InvalidInput(f"{len(found)} runs are named {text!r}; give an id: {', '.join(found)}")
    return found[0]


@contextmanager
def _runs(url: str | None, load_config: Callable[[], ServerConfig]) -> Iterator[_OnServer | _InStorage]:
    if not url:
        StoredRuns((config := load_config()).storage_path)  # Refuses a folder that is no storage.
        if not (url := server_url(config.storage_path)):
            with closing(
                Storage(config.storage_path, config.limits, decode_record, config.database_path)
            ) as storage:
                yield _InStorage(storage)
            return
    with Client(url) as client:
        yield _OnServer(client)
