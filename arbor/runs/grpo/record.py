"""The fields that a GRPO run adds to a run's stored record, and the methods that update them."""

import logging
import time
from typing import Any

from msgspec import field
from msgspec.structs import replace

from arbor.algorithms.metrics import MAX_METRICS, Metrics
from arbor.algorithms.rewards import total_rewards
from arbor.algorithms.rollouts import EstimatorState, Group
from arbor.algorithms.schedules import step_is_full
from arbor.algorithms.standings import standing_after
from arbor.algorithms.symptoms import LATEST_TASKS, WINDOW, Evidence, symptoms
from arbor.config.run import RunOptions
from arbor.protocol import solving
from arbor.protocol.changes import Change, Differences, differences, in_words
from arbor.runs.journal import Journal, PublishedStep
from arbor.runs.requests import RebuildRequest
from arbor.store.database import Database
from arbor.store.payloads import Payload
from arbor.store.records import GroupCounts, RunRecord

log = logging.getLogger(__name__)

# After a change of these options or loop options, rewards cannot be compared with earlier ones.
_OF_THE_REWARD = {"reward_weights", "reward_code", "env"}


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
    reward_ranges: solving.Ranges = field(default_factory=dict)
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
    def reward_weights(self) -> dict[str, float]:
        return dict(self.loop_options.get("reward_weights") or self.options.get("reward_weights", {}))

    @property
    def pass_score(self) -> float:
        given = self.loop_options.get("pass_score")
        return solving.pass_score(self.reward_ranges, self.reward_weights) if given is None else given

    @property
    def end_reason(self) -> str | None:
        is_idle = self.state == "succeeded" and self.accepted and not self.trained
        return f"{super().end_reason}, with nothing trained" if is_idle else super().end_reason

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
        good_step: int | None,
    ) -> None:
        old = _with_good_step(self.record, good_step)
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
            reward_ranges=_ranges_after(old.reward_ranges, group),
        )
        fills_step = step_is_full(record.open_groups, record.open_rollouts, options, record.ranks)
        with self._committing(_with_step_closed(record) if fills_step else record):
            self._groups.add(record.id, record.accepted, old.step + 1, retry_keys, group, payload)
            if standing := standing_after(group):
                rewards = total_rewards(group.rollouts)
                self._database.tasks.add(record.id, record.accepted, old.step + 1, standing, rewards)

    def steer(self, fields: dict[str, Any], changed: Differences) -> None:
        if changed.keys() & _OF_THE_REWARD:
            with self._committing(replace(self.record, reward_ranges={})):
                self._database.tasks.forget(self.record.id, self.record.accepted)
        super().steer(fields | {"symptoms": []} if changed else fields, changed)

    def close_step(self) -> None:
        if self.record.open_groups or self.record.open_replaced:
            self._commit(_with_step_closed(self.record))

    async def groups_of(self, step: int) -> list[Group]:
        return list((await self._groups.of_step(self.record.id, step)).values())

    def add_trained_step(self, step: PublishedStep, groups: list[Group]) -> None:
        old = self.record
        record = replace(
            step.applied_to(old),
            trained=old.trained + sum(not group.skipped for group in groups),
            trained_metadata=groups[-1].run_metadata or old.trained_metadata,
            symptoms=symptoms(self._evidence(step.metrics), old.symptoms),
        )
        with self._committing(record):
            self._database.add_step(record)
        for symptom in record.symptoms:
            if symptom not in old.symptoms:
                log.warning("Run %s: %s", record.id, symptom)

    def _evidence(self, newest: Metrics) -> Evidence:
        record = self.record
        # Steps from before a change say nothing of the run as it is now.
        changed_at = record.changes[-1].step if record.changes else 0
        return Evidence(
            options=record.options_at(record.policy_version + 1),
            first_steps=self.metrics_after(changed_at, WINDOW // 2),
            steps=[*self.metrics_after(max(changed_at, record.policy_version - WINDOW + 1), WINDOW), newest],
            tasks=self._database.tasks.latest(record.id, LATEST_TASKS),
            pass_score=record.pass_score,
            goals=solving.goals(record.reward_ranges, record.reward_weights),
        )

    def add_rebuilt_step(self, step: PublishedStep, request: RebuildRequest) -> None:
        """Record a step whose weights were rebuilt and saved. The groups collected for it are dropped."""
        old, number = self.record, step.number
        record = replace(
            _with_step_closed(step.applied_to(old)),
            skipped=old.accepted - old.trained,
            saved_step=number,
            good_step=number,
            fallback_step=None,
            symptoms=[],
        )
        with self._committing(record := _with_rate(record, request, old.good_step)):
            self._database.add_step(record)
        log.warning("Run %s: %s", record.id, record.changes[-1].text)

    def keep_rate(self, request: RebuildRequest) -> None:
        """Record that a trial has found no better rate."""
        self._commit(_with_rate(self.record, request, None))


def _with_rate(record: GrpoRecord, request: RebuildRequest, restored_step: int | None) -> GrpoRecord:
    options = record.options | {"learning_rate": request.rate}
    changed = differences(record.options, options)
    done = [f"went back to step {restored_step}"] if not request.retrains else []
    done.append(f"changed {in_words(changed)}" if changed else f"kept learning_rate at {request.rate:g}")
    text = "; ".join(filter(None, [request.reason, " and ".join(done)]))
    change = Change(
        record.step, time.time(), "trial" if request.retrains else "collapse", text, changed, restored_step
    )
    sources = record.sources | {"learning_rate": "trial" if request.retrains else "rollback"}
    return replace(record, options=options, sources=sources, changes=[*record.changes, change])


def _with_good_step(record: GrpoRecord, step: int | None) -> GrpoRecord:
    """The good step only moves forward, and never lies before the states that are kept."""
    if step is not None:
        step = max(min(step, record.policy_version), record.good_step or 0, record.oldest_saved_step)
    needs_fallback = step is not None and step < (record.saved_step or 0)
    return replace(record, good_step=step, fallback_step=record.fallback_step if needs_fallback else None)


def _ranges_after(ranges: solving.Ranges, group: Group) -> solving.Ranges:
    values = [(solving.TOTAL, reward) for reward in total_rewards(group.rollouts)]
    values += [each for rollout in group.rollouts for each in rollout.named_rewards.items()]
    # `arbor.train` adds named rewards up itself, and posts their means as metrics.
    values += solving.named_rewards(group.metrics).items()
    return dict(list(solving.widened(ranges, values).items())[:MAX_METRICS])


def _with_step_closed(record: GrpoRecord) -> GrpoRecord:
    return replace(record, step=record.step + 1, open_groups=0, open_rollouts=0, open_replaced=0)
