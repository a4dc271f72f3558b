"""Database format 10: aliases with their traffic, and an index of the runs' names."""

import json
import sqlite3

from arbor.store.folders import Folders

_STATEMENTS = (
    "CREATE TABLE aliases (id TEXT PRIMARY KEY, record BLOB NOT NULL)",
    """
    CREATE TABLE alias_traffic (
        alias_id TEXT NOT NULL,
        hour INTEGER NOT NULL,
        version INTEGER NOT NULL,
        replies INTEGER NOT NULL,
        prompt_tokens INTEGER NOT NULL,
        completion_tokens INTEGER NOT NULL,
        feedback INTEGER NOT NULL,
        reward_sum REAL NOT NULL,
        PRIMARY KEY (alias_id, hour, version)
    ) WITHOUT ROWID
    """,
    "ALTER TABLE runs ADD COLUMN name TEXT",
    "CREATE INDEX runs_by_name ON runs (name) WHERE name IS NOT NULL",
)


def migrate(sql: sqlite3.Connection, folders: Folders) -> None:
    for statement in _STATEMENTS:
        sql.execute(statement)
    for run_id, record in sql.execute("SELECT id, record FROM runs").fetchall():
        sql.execute("UPDATE runs SET name = ? WHERE id = ?", (json.loads(record).get("name"), run_id))
