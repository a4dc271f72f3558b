"""Tinker runs' calls, in the table `instructions`, and their results, in the table `answers`.

Writes happen within `Database.saving`, for the record that counts the call or the result.
"""

import sqlite3
import time

from msgspec import msgpack

from arbor.store.records import RunRecord
from arbor.store.tinker_calls import TinkerCall, TinkerResult

# How long a result is kept, since the SDK asks again for one that was lost on its way.
_RESULT_SECONDS = 3600


class TinkerCallTable:
    def __init__(self, sql: sqlite3.Connection) -> None:
        self._sql = sql

    def add(self, run_id: str, number: int, step: int, call: TinkerCall) -> None:
        self._sql.execute(
            "INSERT INTO instructions VALUES (?, ?, ?, ?)", (run_id, number, step, msgpack.encode(call))
        )

    def after(self, run_id: str, number: int) -> tuple[int, TinkerCall] | None:
        """The next call and its number. Of the finished calls, only those that a replay needs are left."""
        row = self._sql.execute(
            "SELECT number, body FROM instructions WHERE run_id = ? AND number > ? ORDER BY number LIMIT 1",
            (run_id, number),
        ).fetchone()
        return (row[0], msgpack.decode(row[1], type=TinkerCall)) if row else None

    def drop(self, run_id: str, number: int) -> None:
        self._sql.execute("DELETE FROM instructions WHERE run_id = ? AND number = ?", (run_id, number))

    def drop_step(self, run_id: str, step: int) -> None:
        self._sql.execute("DELETE FROM instructions WHERE run_id = ? AND step = ?", (run_id, step))

    def prune(self, run: RunRecord) -> None:
        """Drop the calls that no replay will read."""
        self._sql.execute("DELETE FROM instructions WHERE run_id = ? AND step <= ?", (run.id, run.saved_step))
        if not run.live:
            self._sql.execute("DELETE FROM instructions WHERE run_id = ?", (run.id,))

    def add_result(self, run_id: str, number: int, result: TinkerResult) -> None:
        self._sql.execute("DELETE FROM answers WHERE given_at < ?", (time.time() - _RESULT_SECONDS,))
        self._sql.execute(
            "INSERT INTO answers VALUES (?, ?, ?, ?)", (run_id, number, time.time(), msgpack.encode(result))
        )

    def result(self, run_id: str, number: int) -> TinkerResult | None:
        row = self._sql.execute(
            "SELECT body FROM answers WHERE run_id = ? AND number = ?", (run_id, number)
        ).fetchone()
        return msgpack.decode(row[0], type=TinkerResult) if row else None
