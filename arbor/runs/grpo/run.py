"""A GRPO run: it records what is sampled from it, and accepts scored groups."""

from dataclasses import dataclass
from typing import Literal

from arbor.algorithms.advantages import estimator_for
from arbor.algorithms.metrics import Metrics
from arbor.algorithms.rollouts import Group
from arbor.algorithms.schedules import step_is_full
from arbor.errors import Overloaded
from arbor.runs.checkpoints.starting_weights import StartingWeights
from arbor.runs.context import RunContext
from arbor.runs.creation import NewRun
from arbor.runs.grpo.learner import GrpoLearner
from arbor.runs.grpo.posted_rollouts import PostedRollout, RolloutResolver
from arbor.runs.grpo.record import GrpoJournal, GrpoRecord
from arbor.runs.run import Run
from arbor.sampling.models.model import Model, Weights
from arbor.sampling.policies import Key
from arbor.sampling.sampler import ServedModel
from arbor.store.folders import Folders
from arbor.store.group_table import GroupTable
from arbor.store.sample_table import SampleEntry


class NewGrpoRun(NewRun):
    record_type = GrpoRecord

    async def prepare(self, start: StartingWeights, ranks: int, folders: Folders) -> GrpoRecord:
        return GrpoRecord(**self._common_fields("grpo", start, ranks))


@dataclass(frozen=True)
class PostedGroup:
    rollouts: list[PostedRollout]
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


def receipt_for_repeat(groups: GroupTable, run_id: str, posted: PostedGroup) -> Receipt | None:
    number = next(filter(None, (groups.number_for(run_id, key) for key in posted.retry_keys)), None)
    return Receipt(f"{run_id}:{number}", "duplicate", "it was accepted before") if number else None


class GrpoRun(Run):
    _journal: GrpoJournal

    def __init__(self, record: GrpoRecord, context: RunContext, model: Model | None) -> None:
        database = context.database
        super().__init__(GrpoJournal(record, database), context, model)
        self._samples, self._groups = database.samples, database.groups
        self._max_queued = context.limits.queued_groups
        self._estimator = estimator_for(self.options)
        self._resolver = RolloutResolver(self.id, self.options, self._samples, self._journal.warn)

    def _new_learner(self, model: Model, context: RunContext) -> GrpoLearner:
        return GrpoLearner(self._journal, self._requests, model, self.options, context)

    async def served_model(self) -> ServedModel:
        return ServedModel(await self.model(), self._policy, self.options, self._record_samples)

    async def stand_in_for(self, key: Key, weights: Weights) -> ServedModel | None:
        """Until its first step, the run answers to its base model's name, which older DSPy clients use."""
        untrained = self.record.step == 0 and self.record.saved_step is None
        if untrained and not self.phase.is_parked and key == Weights(await self.model()):
            return ServedModel(weights.model, self._policy, record_samples=self._record_samples)
        return None

    def _record_samples(self, episode: str | None, samples: list[SampleEntry]) -> None:
        if self.record.live:
            self._samples.add(self.id, episode, samples)

    async def accept(self, posted: PostedGroup) -> Receipt:
        """Store a group. Once this returns, it is on disk with its step number."""
        with self._activity.using():
            await self._require_room_in_queue(posted.waits_for_room)
            rollouts = await self._resolver.resolve(await self.model(), posted.rollouts)
        # A repeat may have overtaken this call.
        if receipt := receipt_for_repeat(self._groups, self.id, posted):
            return receipt
        self._require_not_ending()

        group = Group(rollouts, self._estimator.why_no_signal(rollouts), posted.metrics)
        record = self._journal.record
        full = step_is_full(
            record.open_groups + 1, record.open_rollouts + len(rollouts), self.options, record.ranks
        )
        self._journal.add_group(group, posted.retry_keys, fills_step=full)
        self._wake()
        for warning in posted.warnings:
            self._journal.warn(warning)
        if self.options.num_generations not in (None, len(rollouts)):
            self._journal.warn("a group's size differs from num_generations; groups of any size are trained")

        exact = sum(rollout.samples[0].logprobs is not None for rollout in rollouts)
        outcome: Literal["queued", "skipped"] = "skipped" if group.skipped else "queued"
        group_id = f"{self.id}:{self._journal.record.accepted}"
        return Receipt(group_id, outcome, group.skipped, exact, len(rollouts) - exact)

    async def _require_room_in_queue(self, wait: bool) -> None:
        def has_room() -> bool:
            return self._journal.record.queued < self._max_queued

        if wait:
            # Without a backlog, the queue is all in the open step, and waiting would never shorten it.
            await self._wake_until(lambda: has_room() or not self.record.has_backlog)
        elif not has_room():
            self._wake()
            raise Overloaded(
                f"{self._max_queued} groups are waiting to be trained (limits.queued_groups); "
                "call update_model first"
            )
