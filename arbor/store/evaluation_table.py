"""What clients have measured of a run's policy versions, and the answers that they measured it on."""

import asyncio
import sqlite3
from contextlib import suppress
from dataclasses import dataclass

from msgspec import json

from arbor.algorithms.rollouts import Rollout
from arbor.protocol.evaluations import Evaluation
from arbor.store.payloads import Payload, Payloads

# An evaluation's rollouts, by the client's name for each task.
Answers = dict[str, Rollout]
MAX_ANSWERS = 256


@dataclass(frozen=True)
class StoredAnswers:
    payload: Payload
    count: int


def evaluations_in(sql: sqlite3.Connection, run_id: str) -> list[Evaluation]:
    rows = sql.execute(
        "SELECT policy_version, created_at, metrics, answers, series FROM evaluations "
        "WHERE run_id = ? ORDER BY policy_version",
        (run_id,),
    )
    return [Evaluation(version, at, json.decode(metrics), *rest) for version, at, metrics, *rest in rows]


class EvaluationTable:
    def __init__(self, sql: sqlite3.Connection, payloads: Payloads, answer_bytes_per_run: int) -> None:
        self._sql, self._payloads, self._answer_bytes = sql, payloads, answer_bytes_per_run

    def put(self, run_id: str, evaluation: Evaluation, answers: StoredAnswers | None) -> None:
        """Store an evaluation, within `Database.saving`. Its old answers go if `evaluation.answers` is 0."""
        version = evaluation.policy_version
        self._sql.execute(
            "INSERT INTO evaluations (run_id, policy_version, created_at, metrics, series) "
            "VALUES (?, ?, ?, ?, ?) ON CONFLICT DO UPDATE "
            "SET created_at = excluded.created_at, metrics = excluded.metrics, series = excluded.series",
            (run_id, version, evaluation.created_at, json.encode(evaluation.metrics), evaluation.series),
        )
        if not evaluation.answers:
            self._set_answers(run_id, version, None, 0, 0)
        if answers:
            self._set_answers(run_id, version, answers.payload.name, answers.payload.size, answers.count)
            self._prune(run_id, version)

    def set_task_scores(self, run_id: str, version: int, scores: bytes | None) -> None:
        """Store an evaluation's `TaskScores`, as JSON, within `Database.saving`."""
        query = "UPDATE evaluations SET task_scores = ? WHERE run_id = ? AND policy_version = ?"
        self._sql.execute(query, (scores, run_id, version))

    def task_scores(self, run_id: str, version: int) -> bytes | None:
        query = "SELECT task_scores FROM evaluations WHERE run_id = ? AND policy_version = ?"
        row = self._sql.execute(query, (run_id, version)).fetchone()
        return row[0] if row else None

    def _set_answers(self, run_id: str, version: int, payload: str | None, size: int, count: int) -> None:
        self._payloads.drop(run_id, [self._payload(run_id, version)])
        self._sql.execute(
            "UPDATE evaluations SET payload = ?, size = ?, answers = ? "
            "WHERE run_id = ? AND policy_version = ?",
            (payload, size, count, run_id, version),
        )

    def _prune(self, run_id: str, newest: int) -> None:
        """Drop the oldest evaluations' answers beyond the size limit, but keep the first as a baseline."""
        query = "SELECT policy_version, size FROM evaluations WHERE run_id = ? AND answers ORDER BY 1"
        sizes = dict(self._sql.execute(query, (run_id,)).fetchall())
        total = sum(sizes.values())
        for version in list(sizes)[1:]:
            if total > self._answer_bytes and version != newest:
                self._set_answers(run_id, version, None, 0, 0)
                total -= sizes[version]

    def of_run(self, run_id: str) -> list[Evaluation]:
        return evaluations_in(self._sql, run_id)

    async def answers(self, run_id: str, version: int) -> Answers:
        while payload := self._payload(run_id, version):
            with suppress(FileNotFoundError):
                return await asyncio.to_thread(self._payloads.read, run_id, payload, Answers)
            # The file was missing. Try again only if the row now names another, which replaced it.
            if payload == self._payload(run_id, version):
                break
        return {}

    def _payload(self, run_id: str, version: int) -> str | None:
        query = "SELECT payload FROM evaluations WHERE run_id = ? AND policy_version = ?"
        row = self._sql.execute(query, (run_id, version)).fetchone()
        return row[0] if row else None

    def payloads(self, run_id: str) -> set[str]:
        query = "SELECT payload FROM evaluations WHERE run_id = ? AND payload IS NOT NULL"
        return {name for (name,) in self._sql.execute(query, (run_id,))}
