"""Runs and their steps in SQLite, with the tables of groups and Tinker calls beside them.

Calls are synchronous and come from the event loop alone, so each is atomic to the rest of the server.
Rows are small: tokens are in `payloads.py` and `sample_table.py`.
"""

import os
import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from msgspec import json
from msgspec.structs import replace

from arbor.config.server import Limits
from arbor.errors import InvalidInput, StorageFull
from arbor.store.evaluation_table import EvaluationTable
from arbor.store.folders import Folders, relocated
from arbor.store.group_table import GroupTable
from arbor.store.payloads import Payloads
from arbor.store.records import DecodeRecord, RunRecord, StepRecord
from arbor.store.schema import check_format, migrate
from arbor.store.tinker_call_table import TinkerCallTable
from arbor.store.transactions import transaction

_RESERVE_BYTES = 2**19


def read_records(file: Path) -> list[bytes]:
    """Every run's record, newest first, from a database that a server may be using. Nothing is changed."""
    try:
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as connection:
            check_format(connection)
            return _records(connection)
    except sqlite3.Error as error:
        raise InvalidInput(f"{file.parent} is not a storage that can be read: {error}") from None


def _records(connection: sqlite3.Connection) -> list[bytes]:
    return [record for (record,) in connection.execute("SELECT record FROM runs ORDER BY position DESC")]


class Database:
    def __init__(self, file: Path, folders: Folders, limits: Limits, decode_record: DecodeRecord) -> None:
        self._folders, self._decode_record = folders, decode_record
        self._sql = sqlite3.connect(file, check_same_thread=False)
        self._sql.execute("PRAGMA journal_mode = WAL")
        migrate(self._sql, folders)
        self.payloads = Payloads(folders)
        self.groups = GroupTable(self._sql, self.payloads, limits)
        self.evaluations = EvaluationTable(self._sql)
        self.tinker_calls = TinkerCallTable(self._sql, self.payloads, limits.group_bytes)
        # Space that is held back, so that a deletion can be recorded on a full disk.
        self._reserve = file.resolve().with_name(f".{file.resolve().name}.reserve")
        self._has_reserve = False
        self._hold_reserve()

    def tidy(self) -> None:
        """Delete what the last server had no time to."""
        for run in self.runs():
            self.payloads.tidy(run.id, self.groups.payloads(run.id) | self.tinker_calls.payloads(run.id))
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
                "INSERT INTO runs (id, record) VALUES (?, ?) "
                "ON CONFLICT (id) DO UPDATE SET record = excluded.record",
                (run.id, json.encode(run)),
            )
            yield
            for table in (self.groups, self.tinker_calls):
                table.prune(run)
        self._hold_reserve()

    def save_run(self, run: RunRecord, frees_space: bool = False) -> None:
        """`frees_space` is for a change after which files are deleted. It may use the reserve."""
        try:
            with self.saving(run):
                pass
        except StorageFull:
            if not frees_space:
                raise
            self._has_reserve = False
            self._reserve.unlink(missing_ok=True)
            self.save_run(run)

    def _hold_reserve(self) -> None:
        if not self._has_reserve:
            with suppress(OSError):  # What fits is kept, and the next write tries for the rest.
                # Random, since a file system may compress zeros to nothing.
                self._reserve.write_bytes(os.urandom(_RESERVE_BYTES))
                self._has_reserve = True

    def run(self, run_id: str) -> RunRecord | None:
        row = self._sql.execute("SELECT record FROM runs WHERE id = ?", (run_id,)).fetchone()
        return self._decode(row[0]) if row else None

    def runs(self) -> Iterator[RunRecord]:
        """Newest first."""
        return map(self._decode, _records(self._sql))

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
        rows = self._sql.execute(
            "SELECT number, finished_at, metrics FROM steps "
            "WHERE run_id = ? AND number > ? ORDER BY number LIMIT ?",
            (run_id, after, limit),
        )
        return [StepRecord(number, at, json.decode(metrics)) for number, at, metrics in rows]
