"""The database's tables. Its format version is the number of migrations applied to it."""

import logging
import sqlite3
from collections.abc import Callable
from contextlib import suppress

from arbor.errors import InvalidInput
from arbor.store import format_4, format_7, format_8, format_10
from arbor.store.folders import Folders

log = logging.getLogger(__name__)

# Each entry, SQL or a function, upgrades the database by one format. Append only; never edit a released one.
MIGRATIONS: list[str | Callable[[sqlite3.Connection, Folders], None]] = [
    """
    CREATE TABLE runs (
        position INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        record BLOB NOT NULL
    );
    CREATE TABLE samples (
        run_id TEXT NOT NULL,
        number INTEGER NOT NULL,
        id TEXT NOT NULL,
        episode TEXT,
        content_key BLOB NOT NULL,
        sample BLOB NOT NULL,
        PRIMARY KEY (run_id, number)
    );
    CREATE INDEX samples_by_id ON samples (run_id, id, number);
    CREATE INDEX samples_by_content ON samples (run_id, content_key, number);
    CREATE INDEX samples_by_episode ON samples (run_id, episode, number) WHERE episode IS NOT NULL;
    CREATE TABLE groups (
        run_id TEXT NOT NULL,
        number INTEGER NOT NULL,
        step INTEGER NOT NULL,
        body BLOB NOT NULL,
        PRIMARY KEY (run_id, number)
    );
    CREATE INDEX groups_by_step ON groups (run_id, step, number);
    CREATE TABLE retry_keys (
        run_id TEXT NOT NULL,
        key TEXT NOT NULL,
        group_number INTEGER NOT NULL,
        PRIMARY KEY (run_id, key)
    ) WITHOUT ROWID;
    CREATE TABLE steps (
        run_id TEXT NOT NULL,
        number INTEGER NOT NULL,
        metrics BLOB NOT NULL,
        PRIMARY KEY (run_id, number)
    );
    """,
    """
    CREATE TABLE instructions (
        run_id TEXT NOT NULL,
        number INTEGER NOT NULL,
        step INTEGER NOT NULL,
        body BLOB NOT NULL,
        PRIMARY KEY (run_id, number)
    );
    CREATE INDEX instructions_by_step ON instructions (run_id, step);
    CREATE TABLE answers (
        run_id TEXT NOT NULL,
        number INTEGER NOT NULL,
        given_at REAL NOT NULL,
        body BLOB NOT NULL,
        PRIMARY KEY (run_id, number)
    );
    CREATE INDEX answers_by_age ON answers (given_at);
    """,
    "ALTER TABLE steps ADD COLUMN finished_at REAL;",
    format_4.migrate,
    """
    CREATE TABLE evaluations (
        run_id TEXT NOT NULL,
        policy_version INTEGER NOT NULL,
        created_at REAL NOT NULL,
        metrics BLOB NOT NULL,
        PRIMARY KEY (run_id, policy_version)
    );
    """,
    """
    ALTER TABLE evaluations ADD COLUMN payload TEXT;
    ALTER TABLE evaluations ADD COLUMN size INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE evaluations ADD COLUMN answers INTEGER NOT NULL DEFAULT 0;
    """,
    format_7.migrate,
    format_8.migrate,
    """
    ALTER TABLE evaluations ADD COLUMN task_scores BLOB;
    CREATE TABLE tasks (
        run_id TEXT NOT NULL,
        task TEXT NOT NULL,
        rollouts INTEGER NOT NULL,
        total REAL NOT NULL,
        lowest REAL NOT NULL,
        highest REAL NOT NULL,
        last_group INTEGER NOT NULL,
        last_step INTEGER NOT NULL,
        last_highest REAL NOT NULL,
        is_flat INTEGER NOT NULL,
        reply INTEGER,
        PRIMARY KEY (run_id, task)
    ) WITHOUT ROWID;
    CREATE INDEX tasks_by_age ON tasks (run_id, last_group);
    """,
    format_10.migrate,
]


# The tables, other than `runs`, whose rows belong to a run by their `run_id`.
RUN_TABLES = ("steps", "groups", "retry_keys", "tinker_calls", "tinker_results", "evaluations", "tasks")


def check_format(connection: sqlite3.Connection) -> int:
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version > len(MIGRATIONS):
        raise InvalidInput(
            f"the storage has format {version}, from a newer Arbor; this one reads {len(MIGRATIONS)}"
        )
    return int(version)


def migrate(connection: sqlite3.Connection, folders: Folders) -> None:
    version = check_format(connection)
    if is_old := 0 < version < len(MIGRATIONS):
        log.info("Upgrading the storage from format %d to %d", version, len(MIGRATIONS))
    for number, migration in enumerate(MIGRATIONS[version:], start=version + 1):
        with connection:  # A failure rolls back, and leaves the older format whole.
            if isinstance(migration, str):
                connection.executescript(f"BEGIN; {migration}")
            else:
                connection.execute("BEGIN")
                migration(connection, folders)
            connection.execute(f"PRAGMA user_version = {number}")
    if is_old:
        with suppress(sqlite3.OperationalError):  # If there is no room to compact the file, it stays larger.
            connection.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")
