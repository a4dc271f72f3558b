"""Every change to a run's record. Each is on disk before anyone sees it, so a crash takes nothing back."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec.structs import replace
from opentelemetry.context import Context

from arbor.algorithms.metrics import MAX_METRICS, Metrics
from arbor.errors import InvalidInput, RunEnded, StorageFull
from arbor.processes.waiting import Changes
from arbor.protocol.changes import Change, Differences, Verdict, in_words
from arbor.protocol.evaluations import Evaluation, best_of
from arbor.protocol.tracing import current_parent
from arbor.store.database import Database
from arbor.store.evaluation_table import StoredAnswers
from arbor.store.records import Checkpoint, RunRecord, State

log = logging.getLogger(__name__)

Record = TypeVar("Record", bound=RunRecord)


def ended(record: RunRecord) -> RunEnded:
    how = {"failed": f"failed: {record.error}", "cancelled": "was cancelled"}
    return RunEnded(f"run {record.id} {how.get(record.state, record.success_wording)}")


@dataclass(frozen=True)
class PublishedStep:
    """A step whose policy version the workers have loaded, and that only remains to be recorded."""

    number: int
    has_new_weights: bool
    metrics: Metrics

    def applied_to(self, record: Record) -> Record:
        weights_version = self.number if self.has_new_weights else record.weights_version
        return replace(
            record, policy_version=self.number, weights_version=weights_version, metrics=self.metrics
        )


class Journal:
    """The changes that all kinds of run make. A kind with more to record has a subclass."""

    def __init__(self, record: RunRecord, database: Database) -> None:
        self.record = record
        # Wakes waiting tasks whenever the run's record, its phase or its pending requests change.
        self.changes = Changes()
        self._database = database
        # Whether the run has been closed. Another journal may then have a newer record.
        self.is_closed = False
        # For tracing: (the run's `work_accepted` count, the trace of the request that raised it to that).
        self._causes = deque[tuple[int, Context | None]]([(record.work_accepted, None)])

    def next_cause(self) -> Context | None:
        """The trace of the request that brought the next untrained work, unless a restart lost it."""
        while self._causes and self._causes[0][0] <= self.record.work_done:
            self._causes.popleft()
        return self._causes[0][1] if self._causes else None

    def mark_running(self, weights_version: int | None) -> None:
        self._commit(replace(self.record, state="running", started=True, weights_version=weights_version))

    def set_planned(self, **options: object) -> None:
        if options != self.record.planned:
            with suppress(RunEnded, StorageFull):
                self._commit(replace(self.record, planned=options))

    def set_holding(self, is_held: bool, client_error: str | None) -> None:
        record = self.record
        # Once the run is due to end (`record.ending`), a client that comes or goes no longer changes it.
        if (is_held, client_error) != (record.is_held, record.client_error) and not record.ending:
            with suppress(RunEnded, StorageFull):
                self._commit(replace(record, is_held=is_held, client_error=client_error))

    def close_step(self) -> None:
        """Let a partly filled training step be trained. Only GRPO runs have those, and override this."""

    def add_step(self, step: PublishedStep) -> None:
        with self._committing(record := step.applied_to(self.record)):
            self._database.add_step(record)

    def metrics_after(self, step: int, count: int) -> list[Metrics]:
        """The metrics of up to `count` steps that follow `step`."""
        return [each.metrics for each in self._database.steps(self.record.id, step, count)]

    def mark_state_saved(self, step: int) -> None:
        record = self.record
        is_good = record.good_step is None or step <= record.good_step
        self._commit(
            replace(record, saved_step=step, fallback_step=None if is_good else record.oldest_saved_step)
        )

    def steer(self, fields: dict[str, Any], changed: Differences) -> None:
        """Give the record's fields the values that a client now asks for, from the next step on."""
        record = replace(self.record, **fields)
        if changed:
            change = Change(record.step, time.time(), "request", f"changed {in_words(changed)}", changed)
            record = replace(record, changes=[*record.changes, change])
            log.info("Run %s, after step %d: %s", record.id, record.step, change.text)
        self._commit(record)

    def set_verdict(self, verdict: Verdict) -> None:
        """This works after the run has ended too."""
        self._database.save_run(record := replace(self.record, verdict=verdict))
        self._announce(record)

    def add_checkpoint(self, name: str, checkpoint: Checkpoint) -> None:
        """Record a checkpoint as the run's newest, even if it replaces one of the same name."""
        others = {key: saved for key, saved in self.record.checkpoints.items() if key != name}
        self._commit(replace(self.record, checkpoints=others | {name: checkpoint}))

    def set_checkpoints(self, checkpoints: dict[str, Checkpoint]) -> None:
        """Replace the run's list of checkpoints. This works after the run has ended too."""
        self._commit_and_free_space(replace(self.record, checkpoints=checkpoints))

    def add_evaluation(
        self,
        version: int,
        metrics: Metrics,
        series: str | None,
        task_scores: bytes | None = None,
        answers: StoredAnswers | None = None,
    ) -> Evaluation:
        """Add to a policy version's evaluation, or replace it if its `series` (way of measuring) differs."""
        table, run_id = self._database.evaluations, self.record.id
        evaluations = {each.policy_version: each for each in table.of_run(run_id)}
        old = evaluations.get(version)
        is_new = not (old and old.is_joined_by(series))
        if is_new or not old:
            old = Evaluation(version, 0, {}, series=series)
        if len(metrics := old.metrics | metrics) > MAX_METRICS:
            raise InvalidInput(f"metrics: an evaluation may have {MAX_METRICS}")
        evaluations[version] = evaluation = Evaluation(
            version, time.time(), metrics, answers.count if answers else old.answers, old.series
        )
        kept = [(each.step, each.metadata.get("series", "")) for each in self.record.checkpoints.values()]
        record = replace(self.record, best_evaluation=best_of(list(evaluations.values()), kept))
        with self._database.saving(record):
            table.put(run_id, evaluation, answers)
            if task_scores or is_new:
                table.set_task_scores(run_id, version, task_scores)
        self._announce(record)
        return evaluation

    def warn(self, warning: str, cause: Exception | None = None) -> None:
        """Add a warning to the run. Its `cause` goes only to the server's log."""
        if warning not in self.record.warnings:
            log.warning("Run %s: %s%s", self.record.id, warning, f": {cause}" if cause else "")
            with suppress(RunEnded, StorageFull):
                self._commit(replace(self.record, warnings=[*self.record.warnings, warning]))

    def end(self, state: State, client_error: str | None = None, error: str | None = None) -> None:
        self._require_live()
        self._commit_and_free_space(
            replace(self.record, state=state, ended_at=time.time(), client_error=client_error, error=error)
        )

    def _require_live(self) -> None:
        if not self.record.live:
            raise ended(self.record)
        if self.is_closed:
            raise RunEnded(f"run {self.record.id} has stopped")

    def _commit_and_free_space(self, record: RunRecord) -> None:
        """Store a change after which files will be deleted. It succeeds even on a full disk."""
        self._database.save_run(record, frees_space=True)
        self._announce(record)

    def _commit(self, record: RunRecord) -> None:
        with self._committing(record):
            pass

    @contextmanager
    def _committing(self, record: RunRecord) -> Iterator[None]:
        """Store the record with the rows that the block adds. Only then does it become `self.record`."""
        self._require_live()
        with self._database.saving(record):
            yield
        self._announce(record)

    def _announce(self, record: RunRecord) -> None:
        if record.work_accepted > self.record.work_accepted:
            self._causes.append((record.work_accepted, current_parent()))
        self.record = record
        self.changes.notify()
