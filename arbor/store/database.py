"""Runs and their steps in SQLite, with the tables of groups and Tinker calls beside them.

Calls are synchronous and come from the event loop alone, so each is atomic to the rest of the server.
Rows are small: tokens are in `payloads.py` and `sample_table.py`.
"""

import os
import shutil
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from msgspec import json
from msgspec.structs import replace

from arbor.config.server import Limits
from arbor.errors import StorageFull
from arbor.store.alias_table import AliasTable
from arbor.store.evaluation_table import EvaluationTable
from arbor.store.folders import Folders, relocated
from arbor.store.group_table import GroupTable
from arbor.store.payloads import Payloads
from arbor.store.records import DecodeRecord, RunRecord, StepRecord
from arbor.store.schema import RUN_TABLES, migrate
from arbor.store.task_table import TaskTable
from arbor.store.tinker_call_table import TinkerCallTable
from arbor.store.transactions import transaction

_RESERVE_BYTES = 2**19


def records_in(connection: sqlite3.Connection) -> list[bytes]:
    return [record for (record,) in connection.execute("SELECT record FROM runs ORDER BY position DESC")]


class Database:
    def __init__(self, file: Path, folders: Folders, limits: Limits, decode_record: DecodeRecord) -> None:
        self._folders, self._decode_record = folders, decode_record
        self._sql = sqlite3.connect(file, check_same_thread=False)
        self._sql.execute("PRAGMA journal_mode = WAL")
        migrate(self._sql, folders)
        self.payloads = Payloads(folders)
        self.groups = GroupTable(self._sql, self.payloads, limits)
        self.tasks, self.aliases = TaskTable(self._sql), AliasTable(self._sql, self._with_reserve)
        self.evaluations = EvaluationTable(self._sql, self.payloads, limits.group_bytes)
        self.tinker_calls = TinkerCallTable(self._sql, self.payloads, limits.group_bytes)
        # Space that is held back, so that a deletion can be recorded on a full disk.
        self._reserve = file.resolve().with_name(f".{file.resolve().name}.reserve")
        self._has_reserve = False
        self._hold_reserve()

    def tidy(self) -> None:
        """Finish the deletions that the last server left half done."""
        self._folders.settle_deletions(runs := list(self.runs()), self.aliases.by_id)
        for run in runs:
            tables = self.groups, self.tinker_calls, self.evaluations
            self.payloads.tidy(run.id, {name for table in tables for name in table.payloads(run.id)})
            if not run.live:
                shutil.rmtree(self._folders.samples(run.id).parent, ignore_errors=True)

    def close(self) -> None:
        self.payloads.close()
        self._sql.close()

    @contextmanager
    def saving(self, run: RunRecord) -> Iterator[None]:
        """Store a record and the rows that the block adds, in one synced transaction."""
        with self.payloads.dropping(), transaction(self._sql, sync=True):
            self._sql.execute(
                "INSERT INTO runs (id, record, name) VALUES (?, ?, ?) "
                "ON CONFLICT (id) DO UPDATE SET record = excluded.record",
                (run.id, json.encode(run), run.name),
            )
            yield
            for table in (self.groups, self.tinker_calls):
                table.prune(run)
        self._hold_reserve()

    def save_run(self, run: RunRecord, frees_space: bool = False) -> None:
        """Store a run's record. With `frees_space`, a full disk is handled by deleting a reserve file."""

        def save() -> None:
            with self.saving(run):
                pass

        self._with_reserve(save) if frees_space else save()

    def delete_run(self, run_id: str) -> None:
        """Delete a run's rows. The caller deletes its files."""

        def delete() -> None:
            with transaction(self._sql, sync=True):
                self._sql.execute("DELETE FROM runs WHERE id = ?", (run_id,))
                for table in RUN_TABLES:
                    self._sql.execute(f"DELETE FROM {table} WHERE run_id = ?", (run_id,))

        self._with_reserve(delete)

    def _with_reserve(self, write: Callable[[], None]) -> None:
        try:
            write()
        except StorageFull:
            self._has_reserve = False
            self._reserve.unlink(missing_ok=True)
            write()

    def _hold_reserve(self) -> None:
        if not self._has_reserve:
            with suppress(OSError):  # On a full disk, the next write tries again to create the reserve file.
                # The file that reserves disk space is random bytes, since a file system may compress zeros.
                self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))
                self._has_reserve = True

    def run(self, run_id: str) -> RunRecord | None:
        row = self._sql.execute("SELECT record FROM runs WHERE id = ?", (run_id,)).fetchone()
        return self._decode(row[0]) if row else None

    def runs(self) -> Iterator[RunRecord]:
        """Every run's record, newest first."""
        return map(self._decode, records_in(self._sql))

    def runs_named(self, name: str) -> list[RunRecord]:
        rows = self._sql.execute("SELECT record FROM runs WHERE name = ? ORDER BY position DESC", (name,))
        return [self._decode(record) for (record,) in rows]

    def built_on(self, folder: Path, user: str | None) -> str | None:
        """A run or an alias that needs a base model within this folder to stay, in words for `user`."""
        folder = folder.resolve()
        for run in self.runs():
            if (run.started or run.live) and Path(run.model).is_relative_to(folder):
                return f"run {run.id}" if run.visible_to(user) or not run.owner else f"a run of {run.owner}"
        for alias in self.aliases.by_id.values():
            bases = (each.model for each in alias.versions if each.is_kept and each.copy == "adapter")
            is_inside = folder == self._folders.run(alias.id).resolve()
            if not is_inside and any(
                Path(relocated(each, self._folders.root)).is_relative_to(folder) for each in bases
            ):
                return f"the alias {alias.name}" if alias.visible_to(user) else "another user's alias"
        return None

    def _decode(self, stored: bytes) -> RunRecord:
        record = self._decode_record(stored)
        return replace(record, model=relocated(record.model, self._folders.root))

    def add_step(self, run: RunRecord) -> None:
        """Within `saving`, add the metrics of the step that the run has just published."""
        self._sql.execute(
            "INSERT INTO steps VALUES (?, ?, ?, ?)",
            (run.id, run.policy_version, json.encode(run.metrics), time.time()),
        )

    def steps(self, run_id: str, after: int, limit: int) -> list[StepRecord]:
        return [
            StepRecord(number, at, json.decode(metrics))
            for number, at, metrics in self.step_rows(run_id, after, limit)
        ]

    def step_rows(self, run_id: str, after: int, limit: int) -> list[tuple[int, float | None, bytes]]:
        """A run's steps as raw rows, with their metrics left as JSON."""
        return self._sql.execute(
            "SELECT number, finished_at, metrics FROM steps "
            "WHERE run_id = ? AND number > ? ORDER BY number LIMIT ?",
            (run_id, after, limit),
        ).fetchall()
