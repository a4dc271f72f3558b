"""Where each episode of a run begins, and whether it has been posted.

A row outlives the episode's samples, so that an episode whose first turns have expired is known not to
be whole.
"""

import hashlib
import sqlite3
import time

# An episode that was never posted is forgotten this many samples after its last one has expired.
_REMEMBERED_FOR_SAMPLES = 1_000_000
# The bytes budgeted for an episode's row. Episodes with expired samples must fit the limit `sample_bytes`.
_SPACE_PER_ROW = 400

# In this table, `first` and `last` are the row numbers of an episode's first and last samples.
SCHEMA = """
CREATE TABLE IF NOT EXISTS episodes (
    key BLOB PRIMARY KEY,
    first INTEGER NOT NULL,
    last INTEGER NOT NULL,
    posted INTEGER NOT NULL DEFAULT 0,
    posted_at REAL NOT NULL DEFAULT 0
) WITHOUT ROWID;
CREATE INDEX IF NOT EXISTS episodes_by_age ON episodes (posted, last);
"""


def episode_key(name: str) -> bytes:
    """A fixed-size key for an episode's name, however long the name is."""
    return hashlib.blake2b(name.encode(), digest_size=16).digest()


class EpisodeTable:
    def __init__(self, sql: sqlite3.Connection) -> None:
        self._sql = sql

    def join(self, name: str, numbers: range, asked_at: float) -> bool:
        """Add samples to the named episode, or to a new one if it was posted. Returns whether it did.

        Samples that were requested before the post belong to neither episode, and are not added.
        """
        joined = self._sql.execute(
            "INSERT INTO episodes (key, first, last) VALUES (?, ?, ?) ON CONFLICT (key) DO UPDATE "
            "SET first = CASE WHEN posted THEN excluded.first ELSE first END, "
            "last = excluded.last, posted = 0 WHERE posted_at NOT BETWEEN ? AND ?",
            (episode_key(name), numbers[0], numbers[-1], asked_at, time.time()),
        )
        return bool(joined.rowcount)

    def first_sample(self, name: str, only_if_open: bool = False) -> int | None:
        query = "SELECT first FROM episodes WHERE key = ? AND NOT (posted AND ?)"
        row = self._sql.execute(query, (episode_key(name), only_if_open)).fetchone()
        return int(row[0]) if row else None

    def mark_posted(self, name: str, newest_sample: int) -> None:
        """Mark an episode as posted, unless its name has begun a new episode after `newest_sample`."""
        self._sql.execute(
            "UPDATE episodes SET posted = 1, posted_at = ? WHERE key = ? AND NOT posted AND first <= ?",
            (time.time(), episode_key(name), newest_sample),
        )

    def prune(self, oldest_sample: int, sample_bytes: int) -> None:
        remembered = min(_REMEMBERED_FOR_SAMPLES, sample_bytes // _SPACE_PER_ROW)
        self._sql.executemany(
            "DELETE FROM episodes WHERE posted = ? AND last < ?",
            [(True, oldest_sample), (False, oldest_sample - remembered)],
        )
