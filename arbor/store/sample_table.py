"""What live runs have sampled, kept so that a posted rollout can find its exact tokens."""

import sqlite3
from collections.abc import Iterator

from msgspec import msgpack

from arbor.algorithms.rollouts import Sample
from arbor.store.records import RunRecord
from arbor.store.transactions import transaction

# A sample's id, the key of its content, and the sample.
SampleEntry = tuple[str, bytes, Sample]


class SampleTable:
    def __init__(self, sql: sqlite3.Connection, limit_per_run: int) -> None:
        self._sql, self._limit = sql, limit_per_run

    def add(self, run_id: str, episode: str | None, samples: list[SampleEntry]) -> None:
        """Store samples, and expire the run's oldest: whole episodes at a time."""
        with transaction(self._sql, sync=False):
            (last,) = self._sql.execute(
                "SELECT coalesce(max(number), 0) FROM samples WHERE run_id = ?", (run_id,)
            ).fetchone()
            self._sql.executemany(
                "INSERT INTO samples VALUES (?, ?, ?, ?, ?, ?)",
                [
                    (run_id, number, sample_id, episode, key, msgpack.encode(sample))
                    for number, (sample_id, key, sample) in enumerate(samples, start=last + 1)
                ],
            )
            expired = self._sql.execute(
                "DELETE FROM samples WHERE run_id = ? AND number <= ? RETURNING run_id, episode",
                (run_id, last + len(samples) - self._limit),
            ).fetchall()
            self._sql.executemany("DELETE FROM samples WHERE run_id = ? AND episode = ?", expired)

    def prune(self, run: RunRecord) -> None:
        if not run.live:
            self._sql.execute("DELETE FROM samples WHERE run_id = ?", (run.id,))

    def by_id(self, run_id: str, sample_id: str) -> Sample | None:
        return next(self._where("id = ? ORDER BY number LIMIT 1", run_id, sample_id), None)

    def by_content(self, run_id: str, content_key: bytes) -> Iterator[Sample]:
        """The latest few, newest first."""
        return self._where("content_key = ? ORDER BY number DESC LIMIT 256", run_id, content_key)

    def any_by_prompt(self, run_id: str, prompt_key: bytes) -> list[Sample]:
        """At most one sample of this prompt. A content key begins with its prompt's key."""
        clause = "content_key BETWEEN ? AND ? LIMIT 1"
        return list(self._where(clause, run_id, prompt_key, prompt_key + b"\xff" * 32))

    def by_episode(self, run_id: str, episode: str, limit: int) -> Iterator[Sample]:
        return self._where("episode = ? ORDER BY number LIMIT ?", run_id, episode, limit)

    def _where(self, clause: str, run_id: str, *values: str | bytes | int) -> Iterator[Sample]:
        rows = self._sql.execute(
            f"SELECT sample FROM samples WHERE run_id = ? AND {clause}", (run_id, *values)
        )
        return (msgpack.decode(sample, type=Sample) for (sample,) in rows.fetchall())
