"""Runs, samples, groups, instructions and steps in SQLite.

Calls are synchronous and come from the event loop alone, so each is atomic to the rest of the server.
"""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec import json, msgpack

from arbor.config.server import Limits
from arbor.errors import InvalidInput, StorageFull
from arbor.store.instructions import Answer, Instruction
from arbor.store.records import Group, RunRecord, Sample, StepRecord
from arbor.store.schema import check_format, migrate

# A sample's id, the key of its content, and the sample.
SampleEntry = tuple[str, bytes, Sample]

# An answer that was lost on its way is asked for again.
_ANSWER_SECONDS = 3600


def read_runs(file: Path) -> list[RunRecord]:
    """Newest first, from a database that a server may be using. Nothing in it is changed."""
    try:
        with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", uri=True)) as connection:
            check_format(connection)
            return list(_runs(connection))
    except sqlite3.Error as error:
        raise InvalidInput(f"{file.parent} is not a storage that can be read: {error}") from None


def _runs(connection: sqlite3.Connection) -> Iterator[RunRecord]:
    rows = connection.execute("SELECT record FROM runs ORDER BY position DESC").fetchall()
    return (json.decode(record, type=RunRecord) for (record,) in rows)


class Database:
    def __init__(self, file: Path, limits: Limits) -> None:
        self._limits = limits
        self._sql = sqlite3.connect(file, check_same_thread=False)
        self._sql.execute("PRAGMA journal_mode = WAL")
        migrate(self._sql)

    def close(self) -> None:
        self._sql.close()

    @contextmanager
    def _transaction(self, sync: bool = True) -> Iterator[None]:
        """Any transaction survives the server's death; a synced one survives the machine's."""
        self._sql.execute(f"PRAGMA synchronous = {'FULL' if sync else 'NORMAL'}")
        try:
            with self._sql:
                yield
        except sqlite3.OperationalError as error:
            # A quota, and a full disk met while the log's index grows, come as I/O errors.
            if error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
                raise StorageFull(f"the disk is full or failing, so nothing was stored: {error}") from None
            raise

    def save_run(self, run: RunRecord) -> None:
        with self._transaction():
            self._put(run)
            self._prune(run)

    def _prune(self, run: RunRecord) -> None:
        """Drop what the run no longer needs. Whatever a replay would read stays."""
        self._sql.execute(
            "DELETE FROM groups WHERE run_id = ? AND number <= ? AND step <= ?",
            (run.id, run.accepted - self._limits.stored_groups, run.saved_step),
        )
        self._sql.execute("DELETE FROM instructions WHERE run_id = ? AND step <= ?", (run.id, run.saved_step))
        if not run.live:
            self._sql.execute("DELETE FROM samples WHERE run_id = ?", (run.id,))
            self._sql.execute("DELETE FROM instructions WHERE run_id = ?", (run.id,))

    def _put(self, run: RunRecord) -> None:
        self._sql.execute(
            "INSERT INTO runs (id, record) VALUES (?, ?) "
            "ON CONFLICT (id) DO UPDATE SET record = excluded.record",
            (run.id, json.encode(run)),
        )

    def run(self, run_id: str) -> RunRecord | None:
        row = self._sql.execute("SELECT record FROM runs WHERE id = ?", (run_id,)).fetchone()
        return json.decode(row[0], type=RunRecord) if row else None

    def runs(self) -> Iterator[RunRecord]:
        """Newest first."""
        return _runs(self._sql)

    def add_samples(self, run_id: str, episode: str | None, samples: list[SampleEntry]) -> None:
        """Store samples, and expire the run's oldest: whole episodes at a time."""
        with self._transaction(sync=False):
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
                (run_id, last + len(samples) - self._limits.stored_samples),
            ).fetchall()
            self._sql.executemany("DELETE FROM samples WHERE run_id = ? AND episode = ?", expired)

    def sample(self, run_id: str, sample_id: str) -> Sample | None:
        return next(self._samples("id = ? ORDER BY number LIMIT 1", run_id, sample_id), None)

    def samples_with(self, run_id: str, content_key: bytes) -> Iterator[Sample]:
        """The latest few, newest first."""
        return self._samples("content_key = ? ORDER BY number DESC LIMIT 256", run_id, content_key)

    def any_sample_after(self, run_id: str, prompt_key: bytes) -> list[Sample]:
        """At most one sample whose content key begins with this."""
        clause = "content_key BETWEEN ? AND ? LIMIT 1"
        return list(self._samples(clause, run_id, prompt_key, prompt_key + b"\xff" * 32))

    def episode(self, run_id: str, episode: str, limit: int) -> Iterator[Sample]:
        return self._samples("episode = ? ORDER BY number LIMIT ?", run_id, episode, limit)

    def _samples(self, clause: str, run_id: str, *values: str | bytes | int) -> Iterator[Sample]:
        rows = self._sql.execute(
            f"SELECT sample FROM samples WHERE run_id = ? AND {clause}", (run_id, *values)
        )
        return (msgpack.decode(sample, type=Sample) for (sample,) in rows.fetchall())

    def add_group(self, run: RunRecord, step: int, retry_keys: list[str], group: Group) -> None:
        """Store the run's newest group together with the record that counts it."""
        with self._transaction():
            self._put(run)
            self._sql.execute(
                "INSERT INTO groups VALUES (?, ?, ?, ?)", (run.id, run.accepted, step, msgpack.encode(group))
            )
            self._sql.executemany(
                "INSERT INTO retry_keys VALUES (?, ?, ?)", [(run.id, key, run.accepted) for key in retry_keys]
            )

    def group_number(self, run_id: str, retry_key: str) -> int | None:
        row = self._sql.execute(
            "SELECT group_number FROM retry_keys WHERE run_id = ? AND key = ?", (run_id, retry_key)
        ).fetchone()
        return int(row[0]) if row else None

    def retry_keys(self, run_id: str) -> Iterator[str]:
        return (key for (key,) in self._sql.execute("SELECT key FROM retry_keys WHERE run_id = ?", (run_id,)))

    def groups(self, run_id: str, step: int) -> list[Group]:
        return [group for _, group in self.numbered_groups(run_id, step)]

    def numbered_groups(self, run_id: str, step: int) -> Iterator[tuple[int, Group]]:
        """They are decoded as they are taken, which another thread may do."""
        rows = self._sql.execute(
            "SELECT number, body FROM groups WHERE run_id = ? AND step = ? ORDER BY number", (run_id, step)
        )
        return ((number, msgpack.decode(body, type=Group)) for number, body in rows.fetchall())

    def step_of_group(self, run_id: str, number: int) -> int | None:
        row = self._sql.execute(
            "SELECT step FROM groups WHERE run_id = ? AND number = ?", (run_id, number)
        ).fetchone()
        return int(row[0]) if row else None

    def add_instruction(self, run: RunRecord, step: int, instruction: Instruction) -> None:
        """Store the run's newest instruction together with the record that counts it."""
        with self._transaction():
            self._put(run)
            self._sql.execute(
                "INSERT INTO instructions VALUES (?, ?, ?, ?)",
                (run.id, run.instructed, step, msgpack.encode(instruction)),
            )

    def instruction_after(self, run_id: str, number: int) -> tuple[int, Instruction] | None:
        """Of those that are answered, only the ones that a replay needs are left."""
        row = self._sql.execute(
            "SELECT number, body FROM instructions WHERE run_id = ? AND number > ? ORDER BY number LIMIT 1",
            (run_id, number),
        ).fetchone()
        return (row[0], msgpack.decode(row[1], type=Instruction)) if row else None

    def add_answer(self, run: RunRecord, answer: Answer, had_effect: bool, closes_step: bool) -> None:
        """Store the run's newest answer. A step whose last instruction had no effect is void as a whole."""
        with self._transaction():
            self._put(run)
            self._sql.execute("DELETE FROM answers WHERE given_at < ?", (time.time() - _ANSWER_SECONDS,))
            self._sql.execute(
                "INSERT INTO answers VALUES (?, ?, ?, ?)",
                (run.id, run.answered, time.time(), msgpack.encode(answer)),
            )
            if closes_step:
                self._put_metrics(run)
            if not had_effect:
                column, value = ("step", run.policy_version) if closes_step else ("number", run.answered)
                self._sql.execute(
                    f"DELETE FROM instructions WHERE run_id = ? AND {column} = ?", (run.id, value)
                )
            self._prune(run)

    def answer(self, run_id: str, number: int) -> Answer | None:
        row = self._sql.execute(
            "SELECT body FROM answers WHERE run_id = ? AND number = ?", (run_id, number)
        ).fetchone()
        return msgpack.decode(row[0], type=Answer) if row else None

    def add_step(self, run: RunRecord) -> None:
        """Store the record of a run that has just published, and that step's metrics."""
        with self._transaction():
            self._put(run)
            self._put_metrics(run)

    def _put_metrics(self, run: RunRecord) -> None:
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
