"""The migration to database format 4, which holds each token once and keeps tokens out of the database.

It writes files first and changes the database last, so a crash leaves format 3 whole, to be migrated again.
"""

import shutil
import sqlite3
from contextlib import closing
from typing import Any

from msgspec import Raw, msgpack

from arbor.algorithms.finetuning import Example
from arbor.algorithms.rollouts import Group, Rollout, SampledTurn
from arbor.config.server import Limits
from arbor.protocol.encoding import pack
from arbor.protocol.messages import Turn
from arbor.protocol.tokens import floats
from arbor.store.datasets import DATASET_FILE, Dataset
from arbor.store.folders import Folders
from arbor.store.group_table import GroupTable
from arbor.store.payloads import Payloads
from arbor.store.sample_table import Addition, NewSample, SampleTable

_TABLES = """
ALTER TABLE groups RENAME TO old_groups;
DROP INDEX groups_by_step;
CREATE TABLE groups (
    run_id TEXT NOT NULL,
    number INTEGER NOT NULL,
    step INTEGER NOT NULL,
    payload TEXT NOT NULL,
    byte_offset INTEGER NOT NULL,
    size INTEGER NOT NULL,
    summary BLOB NOT NULL,
    PRIMARY KEY (run_id, number)
);
CREATE INDEX groups_by_step ON groups (run_id, step, number);
CREATE INDEX retry_keys_by_age ON retry_keys (run_id, group_number);
ALTER TABLE instructions ADD COLUMN payload TEXT;
ALTER TABLE instructions ADD COLUMN size INTEGER NOT NULL DEFAULT 0;
ALTER TABLE answers ADD COLUMN payload TEXT;
ALTER TABLE answers ADD COLUMN size INTEGER NOT NULL DEFAULT 0;
CREATE INDEX answers_by_size ON answers (run_id, number, size) WHERE payload IS NOT NULL
"""
# Limits so high that no sample expires while it is migrated.
_NO_LIMITS = Limits(stored_samples=2**62, sample_bytes=2**62)


def migrate(sql: sqlite3.Connection, folders: Folders) -> None:
    for statement in _TABLES.split(";"):
        sql.execute(statement)
    for (run_id,) in sql.execute("SELECT id FROM runs").fetchall():
        _move_samples(sql, folders, run_id, posted=_move_groups(sql, folders, run_id))
        _repack_dataset(folders, run_id)
    sql.execute("DROP TABLE old_groups")
    sql.execute("DROP TABLE samples")


def _move_groups(sql: sqlite3.Connection, folders: Folders, run_id: str) -> set[int]:
    """Move a run's groups into files. Returns a hash of each rollout, to tell which episodes were posted."""
    posted = set[int]()
    query = "SELECT number, step, body FROM old_groups WHERE run_id = ? ORDER BY number"
    with closing(Payloads(folders)) as payloads:
        payloads.tidy(run_id, named=())
        for number, step, body in sql.execute(query, (run_id,)):
            old = msgpack.decode(body)
            rollouts = [
                Rollout(list(map(_sample, each["samples"])), each["reward"]) for each in old["rollouts"]
            ]
            group = Group(rollouts, old.get("skipped"), old.get("metrics", {}))
            GroupTable(sql, payloads, _NO_LIMITS).add(
                run_id, number, step, [], group, payloads.write(run_id, group)
            )
            posted.update(_identity(rollout.samples) for rollout in rollouts)
    return posted


def _move_samples(sql: sqlite3.Connection, folders: Folders, run_id: str, posted: set[int]) -> None:
    """Move a run's samples to their own database. An episode counts as posted if a group holds it whole."""
    shutil.rmtree(folders.samples(run_id).parent, ignore_errors=True)
    query = "SELECT id, episode, content_key, sample FROM samples WHERE run_id = ? ORDER BY number"
    episodes = set()
    with closing(SampleTable(run_id, folders.samples(run_id), folders, _NO_LIMITS)) as table:
        for sample_id, episode, key, body in sql.execute(query, (run_id,)):
            new = NewSample(sample_id, key, _sample(msgpack.decode(body)))
            table.add([Addition([new], episode, asked_at=1)])
            episodes.add(episode)
        for name in episodes - {None}:
            stored = table.by_episode(name, limit=-1)
            if _identity([each.sample for each in stored]) in posted:
                table.mark_posted(each.number for each in stored)
                table.end_episodes([name], table.newest())


def _repack_dataset(folders: Folders, run_id: str) -> None:
    def example(old: dict[str, Any]) -> bytes:
        logprobs = old.get("reference_logprobs")
        return pack(Example([Turn.of(*turn) for turn in old["turns"]], logprobs and floats(logprobs)))

    if (file := folders.dataset(run_id) / "dataset.msgpack").exists():
        old = msgpack.decode(file.read_bytes(), type=dict[str, list[Raw]])
        training, validation = (
            [example(msgpack.decode(raw)) for raw in old[part]] for part in ("training", "validation")
        )
        folders.write_synced(file.with_name(DATASET_FILE), msgpack.encode(Dataset(training, validation)))


def _sample(old: dict[str, Any]) -> SampledTurn:
    turn, logprobs = Turn.of(old["prompt"], old["completion"], old["temperature"]), old.get("logprobs")
    return SampledTurn(
        turn,
        old["finish_reason"],
        None if logprobs is None else floats(logprobs),
        old.get("policy_version"),
        old.get("greedy", False),
    )


def _identity(samples: list[SampledTurn]) -> int:
    return hash(tuple((sample.turn.tokens.key, sample.policy_version) for sample in samples))
