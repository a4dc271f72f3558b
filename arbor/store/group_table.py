"""The groups that runs have accepted, numbered from 1, and the keys that mark a post as a repeat."""

import asyncio
import sqlite3
from itertools import takewhile
from typing import Any, Self

from msgspec import Struct, msgpack

from arbor.algorithms.rollouts import Group
from arbor.config.server import Limits
from arbor.store.payloads import Payload, Payloads
from arbor.store.records import RunRecord

# A retried post is recognised until this many newer groups have been accepted.
GROUPS_WITH_RETRY_KEYS = 100_000
_LATEST_RETRY_KEYS = 16_384


class GroupSummary(Struct, frozen=True):
    """What can be listed of a group without reading its tokens. It is stored by field name."""

    skipped: str | None
    rewards: list[float | None]
    task: str | None = None

    @classmethod
    def of(cls, group: Group) -> Self:
        return cls(group.skipped, [rollout.total_reward for rollout in group.rollouts], group.task)


class GroupTable:
    def __init__(self, sql: sqlite3.Connection, payloads: Payloads, limits: Limits) -> None:
        self._sql, self._payloads, self._limits = sql, payloads, limits

    def add(
        self, run_id: str, number: int, step: int, retry_keys: list[str], group: Group, payload: Payload
    ) -> None:
        """Add a group's row, within `Database.saving`. `payload` names the file that holds the group."""
        summary, offset = msgpack.encode(GroupSummary.of(group)), self._end_offset(run_id)
        self._sql.execute(
            "INSERT INTO groups VALUES (?, ?, ?, ?, ?, ?, ?)",
            (run_id, number, step, payload.name, offset, payload.size, summary),
        )
        self._sql.executemany(
            "INSERT INTO retry_keys VALUES (?, ?, ?)", [(run_id, key, number) for key in retry_keys]
        )

    def _end_offset(self, run_id: str) -> int:
        """The total bytes of the run's groups so far. Each row stores this running total as `byte_offset`."""
        row = self._sql.execute(
            "SELECT byte_offset + size FROM groups WHERE run_id = ? ORDER BY number DESC LIMIT 1", (run_id,)
        ).fetchone()
        return int(row[0]) if row else 0

    def bytes_after(self, run_id: str, step: int) -> int:
        row = self._sql.execute(
            "SELECT byte_offset FROM groups WHERE run_id = ? AND step > ? ORDER BY step, number LIMIT 1",
            (run_id, step),
        ).fetchone()
        return self._end_offset(run_id) - int(row[0]) if row else 0

    def prune(self, run: RunRecord) -> None:
        """Drop the oldest groups beyond the storage limits, except those that crash recovery needs."""
        accepted, end = run.group_counts.accepted, self._end_offset(run.id)

        def is_surplus(row: tuple[int, int, int, str]) -> bool:
            number, step, offset, _ = row
            too_many = number <= accepted - self._limits.stored_groups
            replayed = run.live and step > run.oldest_saved_step
            return not replayed and (too_many or end - offset > self._limits.group_bytes)

        oldest_first = self._sql.execute(
            "SELECT number, step, byte_offset, payload FROM groups WHERE run_id = ? ORDER BY number",
            (run.id,),
        )
        surplus = list(takewhile(is_surplus, oldest_first))
        oldest_first.close()
        if surplus:
            self._sql.execute("DELETE FROM groups WHERE run_id = ? AND number <= ?", (run.id, surplus[-1][0]))
            self._payloads.drop(run.id, [payload for *_, payload in surplus])
        self._sql.execute(
            "DELETE FROM retry_keys WHERE run_id = ? AND group_number <= ?",
            (run.id, accepted - GROUPS_WITH_RETRY_KEYS),
        )

    def payloads(self, run_id: str) -> set[str]:
        return {
            name for (name,) in self._sql.execute("SELECT payload FROM groups WHERE run_id = ?", (run_id,))
        }

    def number_for(self, run_id: str, retry_key: str) -> int | None:
        row = self._sql.execute(
            "SELECT group_number FROM retry_keys WHERE run_id = ? AND key = ?", (run_id, retry_key)
        ).fetchone()
        return int(row[0]) if row else None

    def latest_retry_keys(self, run_id: str) -> list[str]:
        rows = self._sql.execute(
            "SELECT key FROM retry_keys WHERE run_id = ? ORDER BY group_number DESC LIMIT ?",
            (run_id, _LATEST_RETRY_KEYS),
        )
        return [key for (key,) in rows]

    async def summaries(self, run_id: str, step: int) -> dict[int, GroupSummary]:
        rows = self._of_step("summary", run_id, step)
        return await asyncio.to_thread(
            lambda: {number: msgpack.decode(summary, type=GroupSummary) for number, summary in rows}
        )

    async def of_step(self, run_id: str, step: int) -> dict[int, Group]:
        """A step's groups by number. Raises FileNotFoundError if they are pruned while they are read."""
        rows = self._of_step("payload", run_id, step)
        return await asyncio.to_thread(
            lambda: {number: self._payloads.read(run_id, name, Group) for number, name in rows}
        )

    def _of_step(self, column: str, run_id: str, step: int) -> list[Any]:
        query = f"SELECT number, {column} FROM groups WHERE run_id = ? AND step = ? ORDER BY number"
        return self._sql.execute(query, (run_id, step)).fetchall()

    def steps(self, run_id: str) -> list[int]:
        """The steps of which groups are kept."""
        rows = self._sql.execute("SELECT DISTINCT step FROM groups WHERE run_id = ? ORDER BY step", (run_id,))
        return [step for (step,) in rows]

    def step_of(self, run_id: str, number: int) -> int | None:
        row = self._sql.execute(
            "SELECT step FROM groups WHERE run_id = ? AND number = ?", (run_id, number)
        ).fetchone()
        return int(row[0]) if row else None
