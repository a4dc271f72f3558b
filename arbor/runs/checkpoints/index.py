"""Looking up, expiring and deleting the checkpoints that a run has saved, also after the run has ended."""

import asyncio
import shutil
import time
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from arbor.errors import InvalidInput, NotFound
from arbor.runs.journal import Journal
from arbor.store.database import Database
from arbor.store.folders import Folders
from arbor.store.records import Checkpoint

# How long a snapshot, the unnamed weights of a sampling client, lasts after its last use.
SNAPSHOT_SECONDS = 24 * 3600
_RENEW_SECONDS = 3600


class CheckpointIndex:
    def __init__(self, journal: Journal, database: Database, folders: Folders, max_snapshots: int) -> None:
        self._journal, self._database, self._folders = journal, database, folders
        self._max_snapshots = max_snapshots

    @property
    def _saved(self) -> dict[str, Checkpoint]:
        return self._journal.record.checkpoints

    def folder(self, name: str) -> Path:
        return self._folders.checkpoint(self._journal.record.id, name)

    def require_unused(self, name: str) -> None:
        if other := self.built_on(name):
            raise InvalidInput(f"{other} is built on the checkpoint {name}; delete that, or use another name")

    def built_on(self, name: str) -> str | None:
        """A run or an alias that has this checkpoint as its base model, and so needs it to stay as it is."""
        is_whole_model = (folder := self.folder(name)).joinpath("config.json").exists()
        return self._database.built_on(folder, self._journal.record.owner) if is_whole_model else None

    async def copy(self, source: str, name: str, metadata: dict[str, Any]) -> None:
        if source not in self._saved:
            raise NotFound(f"run {self._journal.record.id} has no checkpoint {source!r}")
        self.require_unused(name)
        step = self._saved[source].step
        async with self._folders.writing(self.folder(name), sync=True) as staging:
            await asyncio.to_thread(shutil.copytree, self.folder(source), staging, dirs_exist_ok=True)
        self._journal.add_checkpoint(name, Checkpoint(step, time.time(), metadata))

    def set_public(self, name: str, public: bool) -> None:
        self._journal.set_checkpoints(self._saved | {name: replace(self._saved[name], public=public)})

    def set_expiry(self, name: str, expires_at: float | None) -> None:
        self._journal.set_checkpoints(self._saved | {name: replace(self._saved[name], expires_at=expires_at)})

    def renew_snapshot(self, name: str) -> None:
        """Postpone the expiry of a sampling client's temporary checkpoint, because it was just used.

        This writes only once an hour, and after each new checkpoint, since `trim` evicts in order of expiry.
        """
        now, newest = time.time(), max(saved.created_at for saved in self._saved.values())
        if (self._saved[name].expires_at or 0) < max(newest, now - _RENEW_SECONDS) + SNAPSHOT_SECONDS:
            self.set_expiry(name, now + SNAPSHOT_SECONDS)

    async def delete(self, names: list[str]) -> None:
        """Delete checkpoints. The caller must have checked that no run has one as its base model."""
        async with self._folders.deleting(map(self.folder, names)):
            self._journal.set_checkpoints(
                {name: saved for name, saved in self._saved.items() if name not in names}
            )

    async def _delete_unused(self, names: list[str]) -> None:
        if unused := [name for name in names if not self.built_on(name)]:
            await self.delete(unused)

    async def trim(self, max_periodic: int | None) -> None:
        """Beyond their limits, delete the oldest periodic checkpoints and the longest unused snapshots."""
        by_age = [name for name, saved in self._saved.items() if saved.periodic]
        by_use = sorted((saved.expires_at, name) for name, saved in self._saved.items() if saved.snapshot)
        periodic = by_age[:-max_periodic] if max_periodic else []
        await self._delete_unused(periodic + [name for _, name in by_use[: -self._max_snapshots]])

    async def expire(self) -> None:
        ended = not self._journal.record.live
        await self._delete_unused(
            [name for name, saved in self._saved.items() if saved.expired or (saved.snapshot and ended)]
        )
