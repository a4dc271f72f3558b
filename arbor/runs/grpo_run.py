"""A run that takes scored groups, and trains on them with GRPO."""

import time
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal

from arbor.errors import Overloaded
from arbor.runs.advantages import why_no_signal
from arbor.runs.grpo import train_step
from arbor.runs.items import PostedItem, TokenFinder
from arbor.runs.journal import ended
from arbor.runs.learner import Learner
from arbor.runs.metrics import WINDOW, Metrics, symptoms
from arbor.runs.run import Run
from arbor.runs.schedule import step_is_full
from arbor.runs.updates import Outcome
from arbor.store.database import Database, SampleEntry
from arbor.store.records import Group


@dataclass(frozen=True)
class PostedGroup:
    items: list[PostedItem]
    retry_keys: list[str]
    # Whether its sender is held, instead of refused, while the queue is full.
    waits_for_room: bool
    metrics: Metrics
    warnings: list[str]


@dataclass(frozen=True)
class Receipt:
    group_id: str
    outcome: Literal["queued", "skipped", "duplicate"]
    reason: str | None = None
    exact: int = 0
    retokenized: int = 0


def repeat_of(database: Database, run_id: str, retry_keys: list[str]) -> Receipt | None:
    number = next(filter(None, (database.group_number(run_id, key) for key in retry_keys)), None)
    return Receipt(f"{run_id}:{number}", "duplicate", "it was accepted before") if number else None


class GrpoLearner(Learner):
    async def _advance(self) -> None:
        await self._persist(self._train)

    async def _replay(self) -> None:
        for step in self._journal.record.unsaved_steps:
            await self._learn(step)

    async def _train(self) -> None:
        step, started = self._journal.record.policy_version + 1, time.monotonic()
        groups, outcome = await self._learn(step)
        metrics = outcome.metrics | {"train_seconds": time.monotonic() - started}
        earlier = self._shared.storage.database.steps(self._id, step - WINDOW, WINDOW)
        commit = partial(
            self._journal.add_step,
            trained=self._journal.record.trained + sum(not group.skipped for group in groups),
            symptoms=symptoms([*(each.metrics for each in earlier), metrics]),
        )
        await self._publish(metrics, outcome.changed_weights, commit)
        for warning in outcome.warnings:
            self._journal.warn(warning)

    async def _learn(self, step: int) -> tuple[list[Group], Outcome]:
        record, groups = self._journal.record, self._shared.storage.database.groups(self._id, step)
        async with self.policy.pool.lending_memory():
            place = record.earlier_steps + step
            return groups, await train_step(self._call, self._id, groups, place, self._options, record.ranks)


class GrpoRun(Run):
    _learner_class = GrpoLearner

    @cached_property
    def _finder(self) -> TokenFinder:
        return TokenFinder(self.id, self.options, self._database, self._journal.warn)

    def keep_samples(self, episode: str | None, samples: list[SampleEntry]) -> None:
        if self.record.live:
            self._database.add_samples(self.id, episode, samples)

    async def accept(self, posted: PostedGroup) -> Receipt:
        """Store a group. Once this returns, it is on disk with its step number."""
        with self.activity.using():
            await self._room_in_queue(posted.waits_for_room)
            rollouts = await self._finder.rollouts(await self.model(), posted.items)
        # A repeat may have overtaken this call.
        if receipt := repeat_of(self._database, self.id, posted.retry_keys):
            return receipt
        if self._terminating:
            raise ended(self.record)

        group, record = Group(rollouts, why_no_signal(rollouts, self.options), posted.metrics), self.record
        full = step_is_full(
            record.open_groups + 1, record.open_items + len(rollouts), self.options, record.ranks
        )
        self._journal.add_group(group, posted.retry_keys, fills_step=full)
        self._wake()
        for warning in posted.warnings:
            self._journal.warn(warning)
        if self.options.num_generations not in (None, len(rollouts)):
            self._journal.warn("a group's size differs from num_generations; groups of any size are trained")

        exact = sum(rollout.samples[0].logprobs is not None for rollout in rollouts)
        outcome: Literal["queued", "skipped"] = "skipped" if group.skipped else "queued"
        return Receipt(
            f"{self.id}:{self.record.accepted}", outcome, group.skipped, exact, len(rollouts) - exact
        )

    async def _room_in_queue(self, wait: bool) -> None:
        limit = self._shared.config.limits.queued_groups
        if wait:
            # Groups of the open step cannot be trained, so waiting for them would never end.
            await self._wake_until(
                lambda: self.record.queued < limit or self.record.policy_version == self.record.step
            )
        elif self.record.queued >= limit:
            self._wake()
            raise Overloaded(
                f"{limit} groups are waiting to be trained (limits.queued_groups); call update_model first"
            )
