"""The replies that an alias keeps for a while, and the feedback on them. Every call blocks."""

import sqlite3
import time
from contextlib import suppress
from dataclasses import dataclass

from arbor.algorithms.rollouts import SampledTurn
from arbor.errors import StorageFull
from arbor.protocol.encoding import pack, unpack
from arbor.store.sample_table import Addition, SampleTable, StoredSample, delete_up_to

# Deleted text is overwritten, since it was promised to be gone.
_SCHEMA = """
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS times (
    last INTEGER PRIMARY KEY, -- The samples since the previous row, up to this number, were stored `at`.
    at REAL NOT NULL
);
CREATE INDEX IF NOT EXISTS times_by_age ON times (at);
CREATE TABLE IF NOT EXISTS feedback (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    sample_ids TEXT NOT NULL UNIQUE,
    replied_at REAL NOT NULL,
    reward REAL NOT NULL,
    turns BLOB NOT NULL, -- A copy, so that a flood of unrated replies cannot push a rated one out.
    bytes_before INTEGER NOT NULL -- The size of all earlier feedback, as a running total.
);
CREATE INDEX IF NOT EXISTS feedback_by_age ON feedback (replied_at);
CREATE INDEX IF NOT EXISTS feedback_by_bytes ON feedback (bytes_before);
"""
_BYTES_SO_FAR = (
    "coalesce((SELECT bytes_before + length(turns) FROM feedback ORDER BY number DESC LIMIT 1), 0)"
)
# The share of `limits.sample_bytes` that rated replies may fill. SQLite's pages add to that.
_RATED_SHARE = 0.4


@dataclass(frozen=True)
class RatedReply:
    # Numbers only grow, and a changed rating gets a new one.
    number: int
    sample_ids: list[str]
    reward: float
    turns: list[SampledTurn]


class KeptReplies(SampleTable):
    _schema = SampleTable._schema + _SCHEMA

    def add(self, additions: list[Addition]) -> None:
        with suppress(StorageFull):  # An application's reply matters more than keeping it.
            super().add([each._replace(episode=None) for each in additions])

    def _expire(self, sql: sqlite3.Connection) -> None:
        sql.execute(
            "INSERT OR IGNORE INTO times SELECT number, ? FROM samples ORDER BY 1 DESC LIMIT 1",
            (time.time(),),
        )
        super()._expire(sql)
        sql.execute("DELETE FROM times WHERE last < (SELECT min(number) FROM samples)")

    def forget_before(self, moment: float) -> None:
        with self._transaction() as sql:
            times = sql.execute("DELETE FROM times WHERE at < ? RETURNING last", (moment,)).fetchall()
            delete_up_to(sql, max(times, default=[0])[0])
            rated = sql.execute("DELETE FROM feedback WHERE replied_at < ?", (moment,)).rowcount
        if times or rated:
            with self._transaction() as sql:
                sql.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def rating_of(self, sample_ids: list[str]) -> RatedReply | None:
        return next(iter(self._rated("sample_ids = ?", " ".join(sorted(sample_ids)))), None)

    def rated_after(self, number: int, limit: int) -> list[RatedReply]:
        return self._rated("number > ? ORDER BY number LIMIT ?", number, limit)

    def _rated(self, clause: str, *values: str | int) -> list[RatedReply]:
        with self._transaction() as sql:
            query = f"SELECT number, sample_ids, reward, turns FROM feedback WHERE {clause}"
            rows = sql.execute(query, values).fetchall()
        return [
            RatedReply(number, ids.split(), reward, unpack(turns, list[SampledTurn]))
            for number, ids, reward, turns in rows
        ]

    def rate(self, samples: list[StoredSample], reward: float) -> None:
        samples = sorted(samples, key=lambda each: each.number)
        turns, first = pack([each.sample for each in samples]), samples[0].number
        self._folders.require_room(len(turns))
        with self._transaction(sync=True) as sql:
            sql.execute(
                f"INSERT INTO feedback SELECT NULL, ?, at, ?, ?, {_BYTES_SO_FAR} "
                "FROM times WHERE last >= ? ORDER BY last LIMIT 1",
                (" ".join(sorted(each.id for each in samples)), reward, turns, first),
            )
            room = _RATED_SHARE * self._limits.sample_bytes + len(turns)
            sql.execute(f"DELETE FROM feedback WHERE bytes_before < {_BYTES_SO_FAR} - ?", (room,))
            self._expire(sql)

    def rate_again(self, rated: RatedReply, reward: float) -> None:
        with self._transaction(sync=True) as sql:
            sql.execute(
                f"REPLACE INTO feedback SELECT NULL, sample_ids, replied_at, ?, turns, {_BYTES_SO_FAR} "
                "FROM feedback WHERE number = ?",
                (reward, rated.number),
            )
