"""A GRPO run: it records what is sampled from it, and accepts scored groups."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from arbor.algorithms.advantages import estimator_for, rewarded
from arbor.algorithms.metrics import Metrics
from arbor.algorithms.rollouts import Group, Rollout
from arbor.chat.dialogue import label_of
from arbor.config.run import RunOptions
from arbor.errors import InvalidInput, NotFound, Overloaded, RunEnded, StorageFull
from arbor.processes.waiting import uninterrupted
from arbor.protocol.evaluations import Evaluation
from arbor.protocol.feedback import Receipt
from arbor.runs.checkpoints.starting_weights import StartingWeights
from arbor.runs.context import RunContext
from arbor.runs.creation import NewRun
from arbor.runs.episodes import Episodes
from arbor.runs.grpo.feedback import FeedbackReader
from arbor.runs.grpo.learner import GrpoLearner
from arbor.runs.grpo.mistakes import PromptTally
from arbor.runs.grpo.posted_rollouts import GroupResolver, PostedRollout
from arbor.runs.grpo.record import GrpoJournal, GrpoRecord
from arbor.runs.journal import ended
from arbor.runs.planning.planner import Planner
from arbor.runs.requests import RebuildRequest
from arbor.runs.run import LiveRun
from arbor.sampling.models.loading import copy_tokenizer
from arbor.sampling.models.model import Model
from arbor.sampling.policy import Policy
from arbor.sampling.sampler import ServedModel
from arbor.store.evaluation_table import MAX_ANSWERS, StoredAnswers
from arbor.store.folders import Folders
from arbor.store.group_table import GroupTable
from arbor.store.sample_table import SampleTable


class NewGrpoRun(NewRun):
    record_type = GrpoRecord

    async def prepare(self, start: StartingWeights, ranks: int, folders: Folders) -> GrpoRecord:
        record = GrpoRecord(**self._common_fields("grpo", start, ranks))
        # The run keeps a copy of its tokenizer, so its groups stay readable if the model's folder goes.
        async with folders.writing(folders.tokenizer(record.id), sync=True) as staging:
            await asyncio.to_thread(copy_tokenizer, start.model.folder.path, staging)
        return record


@dataclass(frozen=True)
class PostedGroup:
    rollouts: list[PostedRollout]
    retry_keys: list[str]
    # Whether the request waits while the run's queue is full, instead of being refused.
    waits_for_room: bool
    metrics: Metrics
    warnings: list[str]
    # Replaces the run's metadata, in the transaction that stores the group.
    run_metadata: dict[str, Any] | None = None
    # The label of the group's task. Without one, the first prompt names the task.
    task: str | None = None
    good_step: int | None = None


def receipt_for_repeat(groups: GroupTable, run_id: str, posted: PostedGroup) -> Receipt | None:
    number = next(filter(None, (groups.number_for(run_id, key) for key in posted.retry_keys)), None)
    if not number:
        return None
    return Receipt(group_id=f"{run_id}:{number}", outcome="duplicate", reason="it was accepted before")


class GrpoRun(LiveRun):
    _journal: GrpoJournal

    def __init__(self, record: GrpoRecord, context: RunContext, model: Model | None) -> None:
        database = context.database
        super().__init__(GrpoJournal(record, database), context, model)
        self._groups, self._payloads, self._limits = database.groups, database.payloads, context.limits
        self._evaluations = database.evaluations
        self._samples = SampleTable(
            self.id, context.folders.samples(self.id), context.folders, context.limits
        )
        self.episodes = Episodes(record.owner, self._samples, self.model, self.holder.is_alive)
        self._estimator, self._tally = estimator_for(self.options), PromptTally()

    def _close_files(self) -> None:
        self._samples.close()

    def _new_learner(self, model: Model, context: RunContext) -> GrpoLearner:
        return GrpoLearner(self._journal, self._requests, model, self.options, context)

    async def served_model(self) -> ServedModel:
        served = ServedModel(
            await self.model(),
            self._policy,
            self.options,
            set_by_run=self._set_options,
            saved_policy=self._saved_policy,
            helpers=await self.helpers(),
        )
        return self.episodes.serving(served)

    @cached_property
    def _set_options(self) -> frozenset[str]:
        """The names of options set on purpose. Default values inherited from a checkpoint do not count."""
        values, defaults = self.options.model_dump(), RunOptions().model_dump()
        sources = self.record.sources.items()
        return frozenset(
            name for name, source in sources if source != "checkpoint" or values[name] != defaults[name]
        )

    async def _saved_policy(self, current: Policy, name: str) -> Policy:
        if name not in self.record.checkpoints:
            raise InvalidInput(f"the run has moved on from these weights, and has no checkpoint {name}")
        weights = await self._catalog.find(str(self._checkpoints.folder(name)), self.record.owner)
        return self._policies.fixed(weights, weights, current.pool.spec if weights.adapter else None)

    async def add_evaluation(
        self,
        version: int,
        metrics: Metrics,
        series: str | None,
        task_scores: bytes | None,
        posted: dict[str, PostedRollout],
    ) -> Evaluation:
        """Store an evaluation with its answers. An answer whose samples are gone is left out."""
        model = await self.model()
        async with self._accepting:
            earlier = [each for each in self._evaluations.of_run(self.id) if each.policy_version == version]
            joins = earlier and earlier[0].is_joined_by(series)
            answers = await self._evaluations.answers(self.id, version) if joins else {}
            if len(answers.keys() | posted.keys()) > MAX_ANSWERS:
                raise InvalidInput(f"answers: an evaluation may have {MAX_ANSWERS}")
            for task, rollout in posted.items():
                resolver = self._resolver(model, [rollout], is_for_training=False)
                with suppress(NotFound):
                    (answers[task],) = await asyncio.to_thread(resolver.resolve)
                    await asyncio.to_thread(resolver.end_episodes)
            async with self._payloads.writing(self.id, answers) as payload:
                if not self.record.live:  # The run may have ended, or been deleted, during the write.
                    raise ended(self.record)
                stored = StoredAnswers(payload, len(answers))
                return self._journal.add_evaluation(version, metrics, series, task_scores, stored)

    async def rebuild(self, request: RebuildRequest) -> None:
        """Roll the run back, or try or adopt another rate. Groups that arrive meanwhile wait."""
        await uninterrupted(self._rebuild(request))

    async def _rebuild(self, request: RebuildRequest) -> None:
        async with self._accepting:
            self._require_not_ending()
            record = self.record
            if record.good_step is None:
                raise InvalidInput("the run has no step to go back to; post its groups with a good_step")
            if request.snapshot and not self.options.adapter:
                raise InvalidInput("only a run that trains an adapter can try other rates")
            if not request.snapshot:
                last = record.changes[-1] if record.changes else None
                if last and last.step == record.step and last.cause != "request":
                    return None  # This repeats a request whose answer was lost.
                if request.retrains and request.rate == record.options["learning_rate"]:
                    return self._journal.keep_rate(request)
            self._requests.rebuild = request
            try:
                await self._wait_for(request)
            finally:
                self._requests.rebuild = None

    async def accept(self, posted: PostedGroup) -> Receipt:
        """Store a group. Once this returns, it is on disk with its step number."""
        with self._activity.using():
            if posted.waits_for_room:
                # Wait for room in the queue only while a full step awaits training; nothing else frees any.
                await self._wake_until(lambda: not self._why_queue_is_full() or not self.record.has_backlog)
            resolver = self._resolver(model := await self.model(), posted.rollouts, is_for_training=True)
            if any(each.feedback.hint for each in posted.rollouts):
                self._require_teacher_for_hints(model, await self.planner())
            async with self._accepting:
                # A retry of this post may have been stored while this call waited for the lock.
                repeat = receipt_for_repeat(self._groups, self.id, posted)
                return repeat or await uninterrupted(self._store(posted, resolver))

    async def check(self, rollouts: list[PostedRollout]) -> None:
        """Raises if the rollouts' samples or rewards would be refused. Nothing is stored."""
        await asyncio.to_thread(self._resolver(await self.model(), rollouts, is_for_training=True).resolve)

    def _resolver(self, model: Model, posted: list[PostedRollout], is_for_training: bool) -> GroupResolver:
        reader = FeedbackReader(model, self.options, self.record.teacher)
        return GroupResolver(self.id, reader, self._samples, posted, is_for_training)

    def _require_teacher_for_hints(self, model: Model, planner: Planner) -> None:
        if not self.options.teacher_weight:
            self._journal.warn("a hint has no effect, since teacher_weight is 0")
        elif not self.record.teacher and not planner.plan(model.size, self.options).has_room_to_read_hints(
            with_reference=not self.record.reads_hints_with_its_checkpoint
        ):
            raise InvalidInput(
                "hint: its teacher is the starting model, for which this run of full weights has no room "
                "left. Train an adapter, or start the run with that model as its teacher"
            )

    async def _store(self, posted: PostedGroup, resolver: GroupResolver) -> Receipt:
        self._require_not_ending()
        if not posted.waits_for_room and (why := self._why_queue_is_full()):
            self._wake()
            raise Overloaded(f"{why}; call update_model first")
        step, size = self.record.step + 1, len(posted.rollouts)
        group = await asyncio.to_thread(lambda: self._group(resolver.resolve(), step, posted))
        state = await asyncio.to_thread(
            self._estimator.state_after, group.estimator_state, rewarded(group.rollouts)
        )
        async with self._payloads.writing(self.id, group) as payload:
            # End the episodes before committing the group. After a crash in between, the group can be posted
            # again; in the other order, later model calls would join episodes that are already posted.
            await asyncio.to_thread(resolver.end_episodes)
            self._journal.add_group(group, payload, posted.retry_keys, self.options, state, posted.good_step)
        receipt = _receipt(f"{self.id}:{self._journal.record.accepted}", group, size)
        self._wake()
        self.holder.note_work()
        # Samples are marked as trained only after the commit, since marked samples cannot be posted again.
        if not group.skipped:
            with suppress(RunEnded, StorageFull):
                await asyncio.to_thread(resolver.mark_posted)
        for warning in [
            *posted.warnings,
            *sorted(resolver.warnings),
            *([] if self.options.off_policy else self._tally.mistakes_after(size, resolver.sampled)),
        ]:
            self._journal.warn(warning)
        if self.options.num_generations not in (None, size):
            self._journal.warn("a group's size differs from num_generations; groups of any size are trained")
        return receipt

    def _group(self, rollouts: list[Rollout], step: int, posted: PostedGroup) -> Group:
        limit = self.options.max_sample_age
        fresh = [rollout for rollout in rollouts if limit is None or rollout.age_at(step) <= limit]
        skipped = self._estimator.why_no_signal(fresh) if fresh else "no rollout is left"
        record = self._journal.record
        metadata = record.metadata if posted.run_metadata is None else posted.run_metadata
        task, stale = posted.task or label_of(rollouts[0].samples[0].exchange), len(rollouts) - len(fresh)
        return Group(fresh, skipped, posted.metrics, stale, record.estimator_state, metadata, task)

    def _why_queue_is_full(self) -> str | None:
        record, limits = self._journal.record, self._limits
        if record.queued >= limits.queued_groups:
            return f"{limits.queued_groups} groups are waiting to be trained (limits.queued_groups)"
        if self._groups.bytes_after(self.id, record.policy_version) >= limits.queued_bytes:
            return f"{limits.queued_bytes} bytes of groups are waiting to be trained (limits.queued_bytes)"
        return None


def _receipt(group_id: str, group: Group, posted: int) -> Receipt:
    left_out = f"{group.stale} rollout(s) were left out for being older than max_sample_age"
    reason = "; ".join(filter(None, [left_out if group.stale else None, group.skipped]))
    exact = sum(rollout.samples[0].logprobs is not None for rollout in group.rollouts)
    return Receipt(
        group_id=group_id,
        outcome="skipped" if group.skipped else "queued",
        reason=reason or None,
        exact=exact,
        retokenized=len(group.rollouts) - exact,
        stale=group.stale,
        empty=posted - len(group.rollouts) - group.stale,
    )
