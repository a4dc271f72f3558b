"""Runs and their steps in SQLite, with the tables of samples, groups and Tinker calls beside them.

Calls are synchronous and come from the event loop alone, so each is atomic to the rest of the server.
"""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec import json

from arbor.config.server import Limits
from arbor.errors import InvalidInput
from arbor.store.group_table import GroupTable
from arbor.store.records import DecodeRecord, RunRecord, StepRecord
from arbor.store.sample_table import SampleTable
from arbor.store.schema import check_format, migrate
from arbor.store.tinker_call_table import TinkerCallTable
from arbor.store.transactions import transaction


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
    def __init__(self, file: Path, limits: Limits, decode_record: DecodeRecord) -> None:
        self._decode_record = decode_record
        self._sql = sqlite3.connect(file, check_same_thread=False)
        self._sql.execute("PRAGMA journal_mode = WAL")
        migrate(self._sql)
        self.samples = SampleTable(self._sql, limits.stored_samples)
        self.groups = GroupTable(self._sql, limits.stored_groups)
        self.tinker_calls = TinkerCallTable(self._sql)

    def close(self) -> None:
        self._sql.close()

    @contextmanager
    def saving(self, run: RunRecord) -> Iterator[None]:
        """Store a record and the rows that the block adds, in one synced transaction."""
        with transaction(self._sql, sync=True):
            self._sql.execute(
                "INSERT INTO runs (id, record) VALUES (?, ?) "
                "ON CONFLICT (id) DO UPDATE SET record = excluded.record",
                (run.id, json.encode(run)),
            )
            yield
            for table in (self.samples, self.groups, self.tinker_calls):
                table.prune(run)

    def save_run(self, run: RunRecord) -> None:
        with self.saving(run):
            pass

    def run(self, run_id: str) -> RunRecord | None:
        row = self._sql.execute("SELECT record FROM runs WHERE id = ?", (run_id,)).fetchone()
        return self._decode_record(row[0]) if row else None

    def runs(self) -> Iterator[RunRecord]:
        """Newest first."""
        return map(self._decode_record, _records(self._sql))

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
