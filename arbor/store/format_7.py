"""The migration to database format 7, which records what a run was asked for, and evaluations' series."""

import json
import sqlite3

from arbor.config.run import RunOptions
from arbor.store.folders import Folders

# `arbor.train` used to send these options whether or not its user had given them.
_SENT_UNASKED = ("lora", "learning_rate", "groups_per_step", "max_replaced_groups")


def migrate(sql: sqlite3.Connection, _: Folders) -> None:
    """Format 6 did not record where an option came from, so any value but the default counts as asked for."""
    sql.execute("ALTER TABLE evaluations ADD COLUMN series TEXT")
    defaults = RunOptions().model_dump()
    for run_id, stored in sql.execute("SELECT id, record FROM runs").fetchall():
        record = json.loads(stored)
        inherited, asked_instead = record.pop("inherited", []), record.pop("asked_instead", {})
        own = {
            name: value
            for name, value in record["options"].items()
            if value != defaults.get(name) and name not in inherited
        }
        record["asked"] = {name: own[name] for name in own if name not in _SENT_UNASKED} | asked_instead
        record["sources"] = dict.fromkeys(own, "request") | dict.fromkeys(inherited, "checkpoint")
        record["trained_metadata"] = record.get("metadata", {})
        sql.execute("UPDATE runs SET record = ? WHERE id = ?", (json.dumps(record).encode(), run_id))
