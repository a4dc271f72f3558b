"""The database tables of Tinker runs' training calls (such as `forward_backward`) and their results.

Writes happen within `Database.saving`, along with the run's record. A call or a result that holds data for
each token is stored in a file, which a `Payload` names.
"""

import asyncio
import sqlite3
import time
from typing import Any

from msgspec import msgpack

from arbor.protocol.encoding import decode
from arbor.store.payloads import Payload, Payloads
from arbor.store.records import RunRecord
from arbor.store.tinker_calls import TinkerCall, TinkerResult

# How long a result is kept, since the SDK asks again for one that was lost on its way.
_RESULT_SECONDS = 3600


class TinkerCallTable:
    def __init__(self, sql: sqlite3.Connection, payloads: Payloads, result_bytes_per_run: int) -> None:
        self._sql, self._payloads, self._result_bytes = sql, payloads, result_bytes_per_run

    def add(self, run_id: str, number: int, step: int, call: TinkerCall | Payload) -> None:
        self._sql.execute(
            "INSERT INTO tinker_calls VALUES (?, ?, ?, ?, ?, ?)", (run_id, number, step, *_columns(call))
        )

    async def after(self, run_id: str, number: int) -> tuple[int, TinkerCall] | None:
        """The first stored call after `number`, and its number. Finished calls stay only for recovery."""
        row = self._sql.execute(
            "SELECT number, body, payload FROM tinker_calls WHERE run_id = ? AND number > ? "
            "ORDER BY number LIMIT 1",
            (run_id, number),
        ).fetchone()
        return (row[0], await self._read(run_id, row[1], row[2], TinkerCall)) if row else None

    def bytes_after(self, run_id: str, step: int) -> int:
        query = "SELECT total(size) FROM tinker_calls WHERE run_id = ? AND step > ?"
        return int(self._sql.execute(query, (run_id, step)).fetchone()[0])

    def drop(self, run_id: str, number: int) -> None:
        self._delete("tinker_calls", "run_id = ? AND number = ?", run_id, number)

    def drop_step(self, run_id: str, step: int) -> None:
        self._delete("tinker_calls", "run_id = ? AND step = ?", run_id, step)

    def prune(self, run: RunRecord) -> None:
        """Drop the calls that crash recovery cannot need: those up to the saved step, or all at the end."""
        if run.live:
            self._delete("tinker_calls", "run_id = ? AND step <= ?", run.id, run.saved_step)
        else:
            self._delete("tinker_calls", "run_id = ?", run.id)

    def add_result(self, run_id: str, number: int, result: TinkerResult | Payload) -> None:
        """Store a call's result, and delete results that are too old or beyond the run's size limit."""
        self._delete("tinker_results", "given_at < ?", time.time() - _RESULT_SECONDS)
        query = "SELECT total(size), min(number) FROM tinker_results WHERE run_id = ? AND payload IS NOT NULL"
        while (kept := self._sql.execute(query, (run_id,)).fetchone())[0] > self._result_bytes:
            self._delete("tinker_results", "run_id = ? AND number = ?", run_id, kept[1])
        self._sql.execute(
            "INSERT INTO tinker_results VALUES (?, ?, ?, ?, ?, ?)",
            (run_id, number, time.time(), *_columns(result)),
        )

    async def result(self, run_id: str, number: int) -> TinkerResult | None:
        row = self._sql.execute(
            "SELECT body, payload FROM tinker_results WHERE run_id = ? AND number = ?", (run_id, number)
        ).fetchone()
        return await self._read(run_id, row[0], row[1], TinkerResult) if row else None

    def payloads(self, run_id: str) -> set[str]:
        queries = (
            f"SELECT payload FROM {table} WHERE run_id = ?" for table in ("tinker_calls", "tinker_results")
        )
        return {name for query in queries for (name,) in self._sql.execute(query, (run_id,))}

    async def _read(self, run_id: str, body: bytes, payload: str | None, kind: Any) -> Any:
        if payload:
            return await asyncio.to_thread(self._payloads.read, run_id, payload, kind)
        return decode(body, kind)

    def _delete(self, table: str, clause: str, *values: object) -> None:
        rows = self._sql.execute(f"DELETE FROM {table} WHERE {clause} RETURNING run_id, payload", values)
        for run_id, payload in rows.fetchall():
            self._payloads.drop(run_id, [payload])


def _columns(value: TinkerCall | TinkerResult | Payload) -> tuple[bytes, str | None, int]:
    """The values of a row's columns `body`, `payload` and `size`."""
    if isinstance(value, Payload):
        return b"", value.name, value.size
    return (body := msgpack.encode(value)), None, len(body)
