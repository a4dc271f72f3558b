"""A run's checkpoints once they are written, while it lives and after."""

import time
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from arbor.errors import InvalidInput
from arbor.runs.journal import Journal
from arbor.store.records import Checkpoint, RunRecord
from arbor.store.storage import Storage

SNAPSHOT_SECONDS = 24 * 3600


class Shelf:
    def __init__(self, journal: Journal, storage: Storage) -> None:
        self._journal, self._storage = journal, storage

    @property
    def saved(self) -> dict[str, Checkpoint]:
        return self._journal.record.checkpoints

    def folder(self, name: str) -> Path:
        return self._storage.folders.checkpoint(self._journal.record.id, name)

    def require_unused(self, name: str) -> None:
        if other := self._run_built_on(name):
            raise InvalidInput(f"run {other.id} is built on the checkpoint {name}; use another name")

    def _run_built_on(self, name: str) -> RunRecord | None:
        """A run that has this checkpoint as its base model, and so needs it to stay as it is."""
        if not (folder := self.folder(name).resolve()).joinpath("config.json").exists():
            return None
        runs = (run for run in self._storage.database.runs() if run.started or run.live)
        return next((run for run in runs if Path(run.model) == folder), None)

    def add(self, name: str, checkpoint: Checkpoint) -> None:
        others = {key: saved for key, saved in self.saved.items() if key != name}
        self._journal.update(checkpoints=others | {name: checkpoint})

    def amend(self, name: str, **fields: Any) -> None:
        self._journal.set_checkpoints(self.saved | {name: replace(self.saved[name], **fields)})

    def renew_snapshot(self, name: str) -> None:
        """Its expiry also orders it by use. Once an hour, and once after each new one, is enough for both."""
        now, newest = time.time(), max(saved.created_at for saved in self.saved.values())
        if (self.saved[name].expires_at or 0) < max(newest, now - 3600) + SNAPSHOT_SECONDS:
            self.amend(name, expires_at=now + SNAPSHOT_SECONDS)

    async def delete(self, names: list[str]) -> None:
        if gone := [name for name in names if not self._run_built_on(name)]:
            self._journal.set_checkpoints(
                {name: saved for name, saved in self.saved.items() if name not in gone}
            )
            await self._storage.folders.remove(map(self.folder, gone))

    async def trim(self, periodic: int | None, snapshots: int) -> None:
        """Delete all but this many of each."""
        by_age = [name for name, saved in self.saved.items() if saved.periodic]
        by_use = sorted((saved.expires_at, name) for name, saved in self.saved.items() if saved.snapshot)
        await self.delete(
            (by_age[:-periodic] if periodic else []) + [name for _, name in by_use[:-snapshots]]
        )

    async def expire(self) -> None:
        ended = not self._journal.record.live
        await self.delete(
            [name for name, saved in self.saved.items() if saved.expired or (saved.snapshot and ended)]
        )
