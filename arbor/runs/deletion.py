"""Deleting a run or a checkpoint because its user asks, with or without a server."""

import logging
from collections.abc import Callable
from pathlib import Path

from arbor.errors import InUse, NotFound, RunNotEnded
from arbor.runs.journal import Journal
from arbor.store.database import Database
from arbor.store.folders import Folders
from arbor.store.records import RunRecord

log = logging.getLogger(__name__)


class Deleter:
    def __init__(
        self, database: Database, folders: Folders, unload: Callable[[Path], None] = lambda _: None
    ) -> None:
        """`unload` stops the serving of whatever was read from within a folder."""
        self._database, self._folders, self._unload = database, folders, unload

    async def delete_run(self, run: RunRecord) -> None:
        # First, so that nobody is told to cancel a run that could still not be deleted.
        self._require_unused(folder := self._folders.run(run.id), f"run {run.id}", run.owner)
        if run.live:
            raise RunNotEnded(f"run {run.id} has not ended; terminate or cancel it first")
        async with self._folders.deleting([folder]):
            self._database.delete_run(run.id)
            self._unload(folder)
        log.info("Run %s is deleted", run.id)

    async def delete_checkpoint(self, journal: Journal, name: str) -> None:
        run = journal.record
        if name not in run.listed_checkpoints:
            raise NotFound(f"run {run.id} has no checkpoint {name!r}")
        self._require_unused(
            folder := self._folders.checkpoint(run.id, name), f"the checkpoint {name}", run.owner
        )
        async with self._folders.deleting([folder]):
            journal.set_checkpoints({key: saved for key, saved in run.checkpoints.items() if key != name})
            self._unload(folder)
        log.info("Run %s: the checkpoint %s is deleted", run.id, name)

    def _require_unused(self, folder: Path, what: str, owner: str | None) -> None:
        if other := self._database.run_built_on(folder):
            who = (
                f"run {other.id}" if other.visible_to(owner) or not other.owner else f"a run of {other.owner}"
            )
            raise InUse(f"{who} has {what} as its base model, and must be deleted first")
