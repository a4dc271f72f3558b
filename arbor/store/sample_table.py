"""What one live run has sampled, kept so that a posted rollout can find its exact tokens.

Each run has a SQLite file of its own, so that its end frees the disk at once. Every call blocks, and any
thread may make one.
"""

import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec import msgpack

from arbor.algorithms.rollouts import SampledTurn
from arbor.config.server import Limits
from arbor.errors import EpisodeIncomplete, RunEnded
from arbor.protocol.encoding import decode, encode
from arbor.protocol.tokens import KEY_BYTES, TokenChain
from arbor.store import episode_keys, episode_table, token_table
from arbor.store.episode_keys import EpisodeKeys
from arbor.store.episode_table import EpisodeTable, episode_key
from arbor.store.folders import Folders
from arbor.store.token_table import TokenTable
from arbor.store.transactions import insert_rows, transaction

# Holding the file exclusively, SQLite needs no shared memory, and so works on a network file system too.
_SCHEMA = f"""
PRAGMA locking_mode = EXCLUSIVE;
PRAGMA journal_mode = WAL;
PRAGMA wal_autocheckpoint = 256;
BEGIN;
CREATE TABLE IF NOT EXISTS samples (
    number INTEGER PRIMARY KEY,
    id TEXT NOT NULL,
    content_key BLOB NOT NULL,
    episode BLOB,
    posted INTEGER NOT NULL,
    chain BLOB NOT NULL, -- The keys of the chains that the sample holds, one after another.
    sample BLOB NOT NULL,
    top_logprobs BLOB
);
CREATE INDEX IF NOT EXISTS samples_by_id ON samples (id);
CREATE INDEX IF NOT EXISTS samples_by_content ON samples (content_key);
CREATE INDEX IF NOT EXISTS samples_by_episode ON samples (episode) WHERE episode IS NOT NULL;
{token_table.SCHEMA}
{episode_table.SCHEMA}
{episode_keys.SCHEMA}
COMMIT;
"""

# For each sampled token, its likeliest alternatives as (logprob, token id, None), in SGLang's layout.
TopLogprobs = list[list[tuple[float, int, str | None]]]


@dataclass(frozen=True)
class NewSample:
    id: str
    content_key: bytes
    sample: SampledTurn
    # The likeliest alternatives are stored only so that a retried request gets the same answer.
    top_logprobs: TopLogprobs | None = None


class Addition(NamedTuple):
    """The samples of one request."""

    samples: list[NewSample]
    episode: str | None
    asked_at: float


@dataclass(frozen=True)
class StoredSample:
    number: int
    id: str
    # Whether an earlier group has trained on the sample.
    posted: bool
    sample: SampledTurn


class SampleTable:
    _schema = _SCHEMA

    def __init__(self, run_id: str, file: Path | None, folders: Folders, limits: Limits) -> None:
        """Without a `file`, the samples are kept in memory."""
        self._run_id, self._folders, self._limits = run_id, folders, limits
        self._file = file
        self._connection: sqlite3.Connection | None = None
        self._lock, self._closed = threading.Lock(), False
        # By episode and digest, the holders of the valid keys that have been used. Changed under the lock.
        self._used_keys: dict[str, dict[bytes, list[str | None]]] = {}

    @contextmanager
    def _transaction(self, sync: bool = False) -> Iterator[sqlite3.Connection]:
        with self._lock:
            if self._closed:
                raise RunEnded(f"run {self._run_id} has stopped")
            if not self._connection:
                self._connection = self._open()
            with transaction(self._connection, sync):
                yield self._connection

    def _open(self) -> sqlite3.Connection:
        if self._file and not self._file.exists():
            self._folders.require_room()
            self._folders.write_synced(self._file, b"")
        sql = sqlite3.connect(self._file or ":memory:", check_same_thread=False)
        try:
            with transaction(sql, sync=True):
                sql.executescript(self._schema)
        except BaseException:
            sql.close()
            raise
        return sql

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._used_keys.clear()
            if self._connection:
                self._connection.close()

    def add(self, additions: list[Addition]) -> None:
        """Store samples, and expire the oldest beyond the limits."""
        if self._file:
            self._folders.require_room()
        held = list[TokenChain]()
        # Without a sync, a power cut could take a turn out of the middle of an episode.
        with self._transaction(sync=any(each.episode for each in additions)) as sql:
            rows, newest = [], _newest(sql)
            for samples, episode, asked_at in additions:
                numbers = range(newest + 1, (newest := newest + len(samples)) + 1)
                has_joined = episode and EpisodeTable(sql).join(episode, numbers, asked_at)
                key = episode_key(episode) if episode and has_joined else None
                rows += [_row(number, new, key, held) for number, new in zip(numbers, samples, strict=True)]
            insert_rows(sql, "INSERT INTO samples VALUES {}", rows)
            TokenTable(sql).hold(held)
            self._expire(sql)

    def _expire(self, sql: sqlite3.Connection) -> None:
        """Called after each addition, to delete the oldest samples beyond the limits."""
        newest = _newest(sql)
        last = min(newest - 1, max(_oldest(sql) - 1, newest - self._limits.stored_samples))
        while True:
            delete_up_to(sql, last)
            if last == newest - 1 or _size(sql) <= self._limits.sample_bytes:
                break
            last += 1
        EpisodeTable(sql).prune(last + 1, self._limits.sample_bytes)

    def newest(self) -> int:
        with self._transaction() as sql:
            return _newest(sql)

    def mark_posted(self, numbers: Iterable[int]) -> None:
        with self._transaction() as sql:
            sql.executemany("UPDATE samples SET posted = 1 WHERE number = ?", zip(numbers))

    def end_episodes(self, names: list[str], newest: int) -> None:
        """Mark episodes as posted and revoke their keys. One that began after sample `newest` stays open."""
        with self._transaction(sync=bool(names)) as sql:
            for name in names:
                EpisodeTable(sql).mark_posted(name, newest)
                self._revoke_keys(sql, name)

    def close_episodes(self, names: list[str]) -> list[list[str]]:
        """Revoke the episodes' keys. Returns the sample ids of each, or none if its first have expired."""
        with self._transaction() as sql:
            for name in names:
                self._revoke_keys(sql, name)
            return [_ids_in(sql, name) for name in names]

    def issue_keys(self, episodes: list[str], holder: str | None) -> list[str]:
        with self._transaction() as sql:
            return [EpisodeKeys(sql).issue(name, holder) for name in episodes]

    def holders_of_key(self, episode: str, digest: bytes) -> list[str | None]:
        """A list with the holder to which the key was issued, or an empty list if the key is not valid."""
        with self._transaction() as sql:
            if holders := EpisodeKeys(sql).holders(episode, digest):
                self._used_keys.setdefault(episode, {})[digest] = holders
            return holders

    def holders_of_used_key(self, episode: str, digest: bytes) -> list[str | None] | None:
        """`holders_of_key` for a key that is valid and has been asked about before. It never blocks."""
        return self._used_keys.get(episode, {}).get(digest)

    def _revoke_keys(self, sql: sqlite3.Connection, episode: str) -> None:
        self._used_keys.pop(episode, None)
        EpisodeKeys(sql).revoke(episode)

    def is_in_open(self, episode: str, stored: StoredSample) -> bool:
        """Whether the sample is of the unposted episode named `episode`, not an earlier one of that name."""
        with self._transaction() as sql:
            first = EpisodeTable(sql).first_sample(episode, only_if_open=True)
            return first is not None and stored.number >= first

    def newest_id_in(self, episode: str, stem: str) -> str | None:
        """The id of the newest sample in this open episode whose id begins with `stem`."""
        query = "SELECT id FROM samples WHERE id BETWEEN ? AND ? AND number >= ? ORDER BY number DESC LIMIT 1"
        with self._transaction() as sql:
            first = EpisodeTable(sql).first_sample(episode, only_if_open=True)
            row = first and sql.execute(query, (stem, f"{stem}~", first)).fetchone()
        return str(row[0]) if row else None

    def by_id(self, sample_id: str) -> StoredSample | None:
        with self._transaction() as sql:
            return next(iter(_where(sql, "id = ? ORDER BY number DESC LIMIT 1", sample_id)), None)

    def top_logprobs(self, number: int) -> TopLogprobs | None:
        with self._transaction() as sql:
            row = sql.execute("SELECT top_logprobs FROM samples WHERE number = ?", (number,)).fetchone()
        return msgpack.decode(row[0], type=TopLogprobs) if row and row[0] else None

    def by_content(self, content_key: bytes) -> list[StoredSample]:
        """The latest few samples of this prompt and reply, newest first."""
        with self._transaction() as sql:
            return _where(sql, "content_key = ? ORDER BY number DESC LIMIT 256", content_key)

    def any_by_prompt(self, prompt_key: bytes) -> list[StoredSample]:
        """At most one sample of this prompt. A content key begins with its prompt's key."""
        with self._transaction() as sql:
            return _where(sql, "content_key BETWEEN ? AND ? LIMIT 1", prompt_key, prompt_key + b"\xff" * 32)

    def by_episode(self, name: str, limit: int, newest_first: bool = False) -> list[StoredSample]:
        """An episode's samples, or none for an unknown name. Raises if its first samples have expired."""
        with self._transaction() as sql:
            if (first := EpisodeTable(sql).first_sample(name)) is None:
                return []
            if first < _oldest(sql):
                raise EpisodeIncomplete(
                    f"episode {name!r} of run {self._run_id} is not whole: its first calls have expired. "
                    "Post episodes sooner, or raise limits.stored_samples or limits.sample_bytes"
                )
            clause = f"episode = ? AND number >= ? ORDER BY number {'DESC' if newest_first else ''} LIMIT ?"
            return _where(sql, clause, episode_key(name), first, limit)


def delete_up_to(sql: sqlite3.Connection, last: int) -> None:
    for (chains,) in sql.execute("DELETE FROM samples WHERE number <= ? RETURNING chain", (last,)).fetchall():
        for start in range(0, len(chains), KEY_BYTES):
            TokenTable(sql).release(chains[start : start + KEY_BYTES])


def _row(number: int, new: NewSample, episode: bytes | None, held: list[TokenChain]) -> tuple[object, ...]:
    """A sample's row in the table. The token chains that it refers to are added to `held`."""
    chains = list[TokenChain]()
    body, top_logprobs = (
        encode(new.sample, chains.append),
        new.top_logprobs and msgpack.encode(new.top_logprobs),
    )
    held += chains
    keys = b"".join(chain.key for chain in chains)
    return number, new.id, new.content_key, episode, 0, keys, body, top_logprobs


def _where(sql: sqlite3.Connection, clause: str, *values: str | bytes | int) -> list[StoredSample]:
    rows = sql.execute(f"SELECT number, id, posted, sample FROM samples WHERE {clause}", values)
    return [
        StoredSample(number, sample_id, bool(posted), decode(body, SampledTurn, TokenTable(sql).find))
        for number, sample_id, posted, body in rows.fetchall()
    ]


def _ids_in(sql: sqlite3.Connection, episode: str) -> list[str]:
    if (first := EpisodeTable(sql).first_sample(episode)) is None or first < _oldest(sql):
        return []
    query = "SELECT id FROM samples WHERE episode = ? AND number >= ? ORDER BY number"
    return [sample_id for (sample_id,) in sql.execute(query, (episode_key(episode), first))]


def _oldest(sql: sqlite3.Connection) -> int:
    return int(sql.execute("SELECT coalesce(min(number), 0) FROM samples").fetchone()[0])


def _newest(sql: sqlite3.Connection) -> int:
    return int(sql.execute("SELECT coalesce(max(number), 0) FROM samples").fetchone()[0])


def _size(sql: sqlite3.Connection) -> int:
    """The database's size in bytes, without its free pages."""
    pages, free, page_size = (
        int(sql.execute(f"PRAGMA {name}").fetchone()[0])
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * page_size
