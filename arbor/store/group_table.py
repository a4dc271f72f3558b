"""The groups that runs have accepted, numbered from 1, and the keys that mark a post as a repeat."""

import sqlite3
from collections.abc import Iterator

from msgspec import msgpack

from arbor.algorithms.rollouts import Group
from arbor.store.records import RunRecord


class GroupTable:
    def __init__(self, sql: sqlite3.Connection, limit_per_run: int) -> None:
        self._sql, self._limit = sql, limit_per_run

    def add(self, run_id: str, number: int, step: int, retry_keys: list[str], group: Group) -> None:
        """Within `Database.saving`, for the record that counts the group."""
        self._sql.execute(
            "INSERT INTO groups VALUES (?, ?, ?, ?)", (run_id, number, step, msgpack.encode(group))
        )
        self._sql.executemany(
            "INSERT INTO retry_keys VALUES (?, ?, ?)", [(run_id, key, number) for key in retry_keys]
        )

    def prune(self, run: RunRecord) -> None:
        """Drop the oldest groups beyond the limit, unless a replay would read them."""
        self._sql.execute(
            "DELETE FROM groups WHERE run_id = ? AND number <= ? AND step <= ?",
            (run.id, run.group_counts.accepted - self._limit, run.saved_step),
        )

    def number_for(self, run_id: str, retry_key: str) -> int | None:
        row = self._sql.execute(
            "SELECT group_number FROM retry_keys WHERE run_id = ? AND key = ?", (run_id, retry_key)
        ).fetchone()
        return int(row[0]) if row else None

    def retry_keys(self, run_id: str) -> Iterator[str]:
        return (key for (key,) in self._sql.execute("SELECT key FROM retry_keys WHERE run_id = ?", (run_id,)))

    def of_step(self, run_id: str, step: int) -> list[Group]:
        return [group for _, group in self.numbered(run_id, step)]

    def numbered(self, run_id: str, step: int) -> Iterator[tuple[int, Group]]:
        """A step's groups. They are read at once and decoded lazily, so another thread can decode them."""
        rows = self._sql.execute(
            "SELECT number, body FROM groups WHERE run_id = ? AND step = ? ORDER BY number", (run_id, step)
        )
        return ((number, msgpack.decode(body, type=Group)) for number, body in rows.fetchall())

    def step_of(self, run_id: str, number: int) -> int | None:
        row = self._sql.execute(
            "SELECT step FROM groups WHERE run_id = ? AND number = ?", (run_id, number)
        ).fetchone()
        return int(row[0]) if row else None
