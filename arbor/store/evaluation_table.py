"""What clients have measured of a run's policy versions."""

import sqlite3
import time

from msgspec import json

from arbor.store.records import Evaluation
from arbor.store.transactions import transaction


class EvaluationTable:
    def __init__(self, sql: sqlite3.Connection) -> None:
        self._sql = sql

    def put(self, run_id: str, policy_version: int, metrics: dict[str, float]) -> Evaluation:
        """A version has one evaluation, so a repeated request adds none."""
        evaluation = Evaluation(policy_version, time.time(), metrics)
        with transaction(self._sql, sync=True):
            self._sql.execute(
                "INSERT OR REPLACE INTO evaluations VALUES (?, ?, ?, ?)",
                (run_id, policy_version, evaluation.created_at, json.encode(metrics)),
            )
        return evaluation

    def metrics(self, run_id: str, policy_version: int) -> dict[str, float]:
        query = "SELECT metrics FROM evaluations WHERE run_id = ? AND policy_version = ?"
        row = self._sql.execute(query, (run_id, policy_version)).fetchone()
        return json.decode(row[0], type=dict[str, float]) if row else {}

    def of_run(self, run_id: str) -> list[Evaluation]:
        rows = self._sql.execute(
            "SELECT policy_version, created_at, metrics FROM evaluations WHERE run_id = ? ORDER BY 1",
            (run_id,),
        )
        return [
            Evaluation(version, created_at, json.decode(metrics)) for version, created_at, metrics in rows
        ]
