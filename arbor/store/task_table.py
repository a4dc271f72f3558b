"""The rewards that each of a run's tasks has earned, which outlast its groups."""

import sqlite3
from dataclasses import dataclass

from arbor.algorithms.standings import Standing
from arbor.protocol.solving import Solved

# A task is forgotten once this many groups have been accepted since its last.
_GROUPS_REMEMBERED = 100_000
_SOLVED = "CASE WHEN lowest >= :pass THEN 'always' WHEN highest >= :pass THEN 'mixed' ELSE 'never' END"


@dataclass(frozen=True)
class TaskSummary:
    task: str
    solved: Solved
    rollouts: int
    mean: float
    highest: float
    last_group: int
    last_step: int


class TaskTable:
    def __init__(self, sql: sqlite3.Connection) -> None:
        self._sql = sql

    def add(self, run_id: str, group: int, step: int, standing: Standing, rewards: list[float]) -> None:
        """Count a group's rewards for its task, within `Database.saving`."""
        sums = len(rewards), sum(rewards), min(rewards), max(rewards)
        latest = group, step, standing.highest, standing.is_flat, standing.reply
        self._sql.execute(
            "INSERT INTO tasks VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET "
            "rollouts = rollouts + excluded.rollouts, total = total + excluded.total, "
            "lowest = min(lowest, excluded.lowest), highest = max(highest, excluded.highest), "
            "(last_group, last_step, last_highest, is_flat, reply) = (?, ?, ?, ?, ?)",
            (run_id, standing.task, *sums, *latest, *latest),
        )
        self.forget(run_id, group - _GROUPS_REMEMBERED)

    def forget(self, run_id: str, up_to_group: int) -> None:
        self._sql.execute("DELETE FROM tasks WHERE run_id = ? AND last_group <= ?", (run_id, up_to_group))

    def latest(self, run_id: str, count: int) -> list[Standing]:
        """The standings of the tasks that came up last, newest first."""
        rows = self._sql.execute(
            "SELECT task, last_highest, is_flat, reply FROM tasks "
            "WHERE run_id = ? ORDER BY last_group DESC LIMIT ?",
            (run_id, count),
        )
        return [Standing(*row) for row in rows]

    def counts(self, run_id: str, pass_score: float) -> dict[Solved, int]:
        query = f"SELECT {_SOLVED}, count(*) FROM tasks WHERE run_id = :run GROUP BY 1"
        counts: dict[Solved, int] = {"always": 0, "never": 0, "mixed": 0}
        counts.update(self._sql.execute(query, {"run": run_id, "pass": pass_score}).fetchall())
        return counts

    def listed(
        self, run_id: str, pass_score: float, solved: Solved | None, offset: int, limit: int
    ) -> list[TaskSummary]:
        """The run's tasks, or those that are `solved` so, with the latest to come up first."""
        rows = self._sql.execute(
            f"SELECT task, {_SOLVED} AS solved, rollouts, total / rollouts, highest, last_group, last_step "
            "FROM tasks WHERE run_id = :run AND solved = coalesce(:solved, solved) "
            "ORDER BY last_group DESC LIMIT :limit OFFSET :offset",
            {"run": run_id, "pass": pass_score, "solved": solved, "limit": limit, "offset": offset},
        )
        return [TaskSummary(*row) for row in rows]
