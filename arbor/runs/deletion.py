"""Deleting a run or a checkpoint because its user asks, with or without a server."""

import logging
from collections.abc import Callable
from pathlib import Path

from arbor.errors import InUse, NotFound, RunNotEnded
from arbor.runs.checkpoints.index import CheckpointIndex
from arbor.store.database import Database
from arbor.store.folders import Folders
from arbor.store.records import RunRecord

log = logging.getLogger(__name__)


class Deleter:
    def __init__(
        self, database: Database, folders: Folders, unload: Callable[[Path], None] = lambda _: None
    ) -> None:
        """`unload` is called with each deleted folder, so that workers stop serving the weights in it."""
        self._database, self._folders, self._unload = database, folders, unload

    async def delete_run(self, run: RunRecord) -> None:
        folder = self._folders.run(run.id)
        # Check for dependent runs first, so that nobody cancels a run only to find it cannot be deleted.
        refuse_if_built_on(self._database.built_on(folder, run.owner), f"run {run.id}")
        if run.live:
            raise RunNotEnded(f"run {run.id} has not ended; terminate or cancel it first")
        async with self._folders.deleting([folder]):
            self._database.delete_run(run.id)
            self._unload(folder)
        log.info("Run %s is deleted", run.id)

    async def delete_checkpoint(self, run: RunRecord, checkpoints: CheckpointIndex, name: str) -> None:
        if name not in run.listed_checkpoints:
            raise NotFound(f"run {run.id} has no checkpoint {name!r}")
        refuse_if_built_on(checkpoints.built_on(name), f"the checkpoint {name}")
        self._unload(checkpoints.folder(name))
        await checkpoints.delete([name])
        log.info("Run %s: the checkpoint %s is deleted", run.id, name)


def refuse_if_built_on(dependant: str | None, what: str) -> None:
    if dependant:
        raise InUse(f"{dependant} has {what} as its base model, and must be deleted first")
