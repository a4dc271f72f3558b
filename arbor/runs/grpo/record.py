"""The fields that a GRPO run adds to a run's stored record, and the methods that update them."""

import logging

from msgspec import field
from msgspec.structs import replace

from arbor.algorithms.rollouts import EstimatorState, Group
from arbor.algorithms.schedules import step_is_full
from arbor.config.run import RunOptions
from arbor.runs.journal import Journal, PublishedStep
from arbor.store.database import Database
from arbor.store.payloads import Payload
from arbor.store.records import GroupCounts, RunRecord

log = logging.getLogger(__name__)


class GrpoRecord(RunRecord, frozen=True, kw_only=True):
    kind: str = "grpo"
    # How many groups the run has accepted, trained and skipped.
    accepted: int = 0
    trained: int = 0
    skipped: int = 0
    # How many groups, and rollouts, have been collected so far for the next training step.
    open_groups: int = 0
    open_rollouts: int = 0
    # Skipped groups that do not count towards filling the next training step; at most `max_replaced_groups`.
    open_replaced: int = 0
    estimator_state: EstimatorState = field(default_factory=dict)
    # Signs of trouble in the latest steps. Unlike warnings, they are removed when the trouble ends.
    symptoms: list[str] = field(default_factory=list)

    @property
    def queued(self) -> int:
        return self.accepted - self.trained - self.skipped

    @property
    def group_counts(self) -> GroupCounts:
        return GroupCounts(self.accepted, self.queued, self.trained, self.skipped)

    @property
    def groups_in_open_step(self) -> int:
        return self.open_groups

    @property
    def reads_hints_with_its_checkpoint(self) -> bool:
        return bool(self.earlier_steps and not self.teacher)

    @property
    def public_warnings(self) -> list[str]:
        return self.warnings + self.symptoms


class GrpoJournal(Journal):
    record: GrpoRecord

    def __init__(self, record: GrpoRecord, database: Database) -> None:
        super().__init__(record, database)
        self._groups = database.groups

    def add_group(
        self,
        group: Group,
        payload: Payload,
        retry_keys: list[str],
        options: RunOptions,
        estimator_state: EstimatorState,
    ) -> None:
        old = self.record
        counts = not group.skipped or old.open_replaced >= options.max_replaced_groups
        record = replace(
            old,
            accepted=old.accepted + 1,
            skipped=old.skipped + bool(group.skipped),
            open_groups=old.open_groups + counts,
            open_rollouts=old.open_rollouts + counts * (len(group.rollouts) + group.stale),
            open_replaced=old.open_replaced + (not counts),
            metadata=group.run_metadata,
            estimator_state=estimator_state,
        )
        fills_step = step_is_full(record.open_groups, record.open_rollouts, options, record.ranks)
        with self._committing(_with_step_closed(record) if fills_step else record):
            self._groups.add(record.id, record.accepted, old.step + 1, retry_keys, group, payload)

    def close_step(self) -> None:
        if self.record.open_groups or self.record.open_replaced:
            self._commit(_with_step_closed(self.record))

    async def groups_of(self, step: int) -> list[Group]:
        return list((await self._groups.of_step(self.record.id, step)).values())

    def add_trained_step(self, step: PublishedStep, groups: list[Group], symptoms: list[str]) -> None:
        old = self.record
        record = replace(
            step.applied_to(old),
            trained=old.trained + sum(not group.skipped for group in groups),
            trained_metadata=groups[-1].run_metadata or old.trained_metadata,
            symptoms=symptoms,
        )
        with self._committing(record):
            self._database.add_step(record)
        for symptom in symptoms:
            if symptom not in old.symptoms:
                log.warning("Run %s: %s", record.id, symptom)


def _with_step_closed(record: GrpoRecord) -> GrpoRecord:
    return replace(record, step=record.step + 1, open_groups=0, open_rollouts=0, open_replaced=0)
