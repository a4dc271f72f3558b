"""A run's record. Each change is on disk before anyone sees it, so a crash takes nothing back."""

import contextlib
import logging
import time
from typing import Any

from msgspec.structs import replace

from arbor.errors import RunEnded, StorageFull
from arbor.processes.waiting import Changes
from arbor.store.database import Database
from arbor.store.instructions import Answer, Instruction, closes_step
from arbor.store.records import Checkpoint, Group, RunRecord

log = logging.getLogger(__name__)


def ended(record: RunRecord) -> RunEnded:
    how = {"failed": f"failed: {record.error}", "cancelled": "was cancelled"}
    return RunEnded(
        f"run {record.id} {how.get(record.state, 'succeeded' if record.job else 'was terminated')}"
    )


class Journal:
    def __init__(self, record: RunRecord, database: Database) -> None:
        self.record = record
        self.changes = Changes()
        self._database = database

    def update(self, **fields: Any) -> None:
        self._database.save_run(record := self._with(**fields))
        self._show(record)

    def add_group(self, group: Group, retry_keys: list[str], fills_step: bool) -> None:
        old = self.record
        record = self._with(
            accepted=old.accepted + 1,
            skipped=old.skipped + bool(group.skipped),
            step=old.step + fills_step,
            open_groups=0 if fills_step else old.open_groups + 1,
            open_items=0 if fills_step else old.open_items + len(group.rollouts),
        )
        self._database.add_group(record, old.step + 1, retry_keys, group)
        self._show(record)

    def close_step(self) -> None:
        if self.record.open_groups:
            self.update(step=self.record.step + 1, open_groups=0, open_items=0)

    def add_step(self, **published: Any) -> None:
        self._database.add_step(record := self._with(**published))
        self._show(record)

    def add_instruction(self, number: int, instruction: Instruction) -> None:
        step = self.record.step + closes_step(instruction)
        record = self._with(instructed=number, instructed_at=time.time(), step=step)
        self._database.add_instruction(record, self.record.step + 1, instruction)
        self._show(record)

    def add_answer(self, number: int, answer: Answer, had_effect: bool, **published: Any) -> None:
        old = self.record
        state = old.ending if old.ending and number == old.instructed else old.state
        record = self._with(answered=number, state=state, **published)
        self._database.add_answer(record, answer, had_effect, closes_step=bool(published))
        self._show(record)

    def set_checkpoints(self, checkpoints: dict[str, Checkpoint]) -> None:
        """They alone can change after the run's end."""
        self._database.save_run(record := replace(self.record, checkpoints=checkpoints))
        self._show(record)

    def warn(self, warning: str, cause: Exception | None = None) -> None:
        """The cause is for the log alone."""
        if warning not in self.record.warnings:
            log.warning("Run %s: %s%s", self.record.id, warning, f": {cause}" if cause else "")
            with contextlib.suppress(RunEnded, StorageFull):
                self.update(warnings=[*self.record.warnings, warning])

    def _with(self, **fields: Any) -> RunRecord:
        if not self.record.live:
            raise ended(self.record)
        record = replace(self.record, **fields)
        return record if record.live else replace(record, ended_at=time.time())

    def _show(self, record: RunRecord) -> None:
        for symptom in record.symptoms:
            if symptom not in self.record.symptoms:
                log.warning("Run %s: %s", record.id, symptom)
        self.record = record
        self.changes.notify()
