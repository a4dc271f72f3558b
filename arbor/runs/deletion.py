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
        _refuse_if_in_use(self._database.run_built_on(folder), f"run {run.id}", run.owner)
        if run.live:
            raise RunNotEnded(f"run {run.id} has not ended; terminate or cancel it first")
        async with self._folders.deleting([folder]):
            self._database.delete_run(run.id)
            self._unload(folder)
        log.info("Run %s is deleted", run.id)

    async def delete_checkpoint(self, run: RunRecord, checkpoints: CheckpointIndex, name: str) -> None:
        if name not in run.listed_checkpoints:
            raise NotFound(f"run {run.id} has no checkpoint {name!r}")
        _refuse_if_in_use(checkpoints.run_built_on(name), f"the checkpoint {name}", run.owner)
        self._unload(checkpoints.folder(name))
        await checkpoints.delete([name])
        log.info("Run %s: the checkpoint %s is deleted", run.id, name)


def _refuse_if_in_use(dependant: RunRecord | None, what: str, owner: str | None) -> None:
    if dependant:
        may_be_named = dependant.visible_to(owner) or not dependant.owner
        who = f"run {dependant.id}" if may_be_named else f"a run of {dependant.owner}"
        raise InUse(f"{who} has {what} as its base model, and must be deleted first")
