"""The client's training loop: roll out groups concurrently, post each when done, validate between steps."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from arbor.client.rollouts.outcomes import NO_CALL, Failed, Outcome, Scored, mean_metrics, scored
from arbor.client.rollouts.runner import RolloutRunner
from arbor.client.rollouts.scores import rewards_of
from arbor.client.run import AsyncRun
from arbor.client.tasks.labels import label_of
from arbor.client.training.driver import POLL_SECONDS, Driver
from arbor.client.training.notices import Losses
from arbor.client.training.order import TaskOrder
from arbor.client.training.pilot import Pilot
from arbor.client.training.validation import Validator
from arbor.errors import ArborError, InvalidInput
from arbor.protocol.episodes import EpisodeName
from arbor.protocol.feedback import Receipt
from arbor.protocol.gathering import cancel_all
from arbor.protocol.run_state import RunState

log = logging.getLogger("arbor")

_GROUP_SIZE = 8
_FEWEST_FAILED_GROUPS_TO_STOP = 8
# The key of the loop's progress in the run's metadata.
_PROGRESS = "task_order"


@dataclass(frozen=True)
class LoopPlan:
    steps: int
    # With None for the group size or the seed, the value of the resumed run or checkpoint is used.
    group_size: int | None
    seed: int | None
    # A digest of the reward's code and settings. If it changes, the stored lowest score is forgotten.
    scale: str = ""
    # Whether a slow group gets a stand-in so that training need not wait. The slow one joins a later step.
    replaces_slow_groups: bool = True


@dataclass(frozen=True, eq=False)
class _Group:
    position: int
    # The policy version that was served when the group began.
    version: int
    outcomes: asyncio.Task[list[Outcome]]
    starts: list[float]


class Loop(Driver):
    def __init__(
        self,
        run: AsyncRun,
        state: RunState,
        tasks: Sequence[Any],
        runner: RolloutRunner,
        plan: LoopPlan,
        validator: Validator | None,
        pilot: Pilot | None = None,
    ) -> None:
        super().__init__(run, state, plan.steps, validator)
        self._tasks, self._runner, self._plan = tasks, runner, plan
        self._pilot, self._losses = pilot, Losses()
        progress = state.metadata.get(_PROGRESS, {})
        self._order = TaskOrder(
            len(tasks), progress.get("seed", 0) if plan.seed is None else plan.seed, progress
        )
        self._group_size: int = plan.group_size or progress.get("group_size", _GROUP_SIZE)
        runner.scoring.lowest = progress.get("lowest", 0) if progress.get("scale") == plan.scale else 0
        self._groups_per_step: int = state.options["groups_per_step"]
        self._groups: list[_Group] = []
        # The request that waits for the trainer's next version, while groups are being rolled out.
        self._next_version: asyncio.Task[RunState] | None = None
        # One error for each consecutive group in which every rollout failed. Too many of them stop training.
        self._failures: list[Failed] = []
        self._left_out_posted = 0

    async def _feed(self) -> None:
        try:
            if self._state.loop_options.get("group_size") != self._group_size:
                await self._run._post("loop_options", group_size=self._group_size)
            while self._state.step < self._plan.steps:
                self._begin_groups()
                if group := await self._finished_group():
                    step = self._state.step
                    await self._post(group)
                    await self._validate_if_due()
                    if step < self._state.step < self._plan.steps:
                        await self._steer()
                elif self._next_version and self._next_version.done():
                    self._next_version.result()
                    self._next_version = None
                    await self._refresh()  # The answer may be older than the last post.
                if self._validator:
                    self._validator.raise_any_failure()
            if self._groups:
                log.warning("Arbor: %d slow group(s) had not finished by the last step", len(self._groups))
        finally:
            await cancel_all(group.outcomes for group in self._groups)
            await cancel_all(filter(None, [self._next_version]))

    def _begin_groups(self) -> None:
        """Start rolling out as many groups as can be trained before they are `max_staleness` versions old."""
        state, plan = self._state, self._plan
        steps_ahead = (state.max_staleness or 0) + 1
        last_step = min(state.policy_version + steps_ahead, plan.steps)
        wanted = (last_step - state.step) * self._groups_per_step - state.open_groups
        # With `max_staleness`, the trainer has a device of its own, which idles once all steps are trained.
        trainer_idles = bool(state.max_staleness) and state.policy_version == state.step
        slow_before = self._runner.slow_if_begun_before(trainer_idles) if plan.replaces_slow_groups else 0
        timely = [group for group in self._groups if all(start > slow_before for start in group.starts)]
        # A server restart fails every group in flight, so give up only when more than that fail in a row.
        if len(self._failures) >= max(
            _FEWEST_FAILED_GROUPS_TO_STOP, (steps_ahead + 1) * self._groups_per_step
        ):
            if not timely:
                raise self._failures[0].error
            return
        for _ in range(wanted - len(timely)):
            position, starts = self._order.take(), list[float]()
            task = self._tasks[self._order.task_at(position)]
            episodes = [EpisodeName.for_training(position, member) for member in range(self._group_size)]
            outcomes = asyncio.create_task(self._runner.roll_out(task, episodes, starts))
            self._groups.append(_Group(position, state.policy_version, outcomes, starts))

    async def _finished_group(self) -> _Group | None:
        """Wait for a group or for the next version, but not so long that slow groups would go unnoticed."""
        if not self._next_version and self._state.policy_version < self._state.step:
            self._next_version = asyncio.create_task(self._later_state())
        waiting = [*filter(None, [self._next_version]), *(each.outcomes for each in self._groups)]
        pause = asyncio.create_task(asyncio.sleep(POLL_SECONDS))
        await asyncio.wait([pause, *waiting], return_when=asyncio.FIRST_COMPLETED)
        return next((group for group in self._groups if group.outcomes.done()), None)

    async def _post(self, group: _Group) -> None:
        self._groups.remove(group)
        index = self._order.task_at(group.position)
        task = label_of(index, self._tasks[index])
        if warning := self._losses.note(task, group.outcomes.result()):
            await self._run._post("warnings", text=warning)
        outcomes = self._runner.scoring.with_failures_scored(group.outcomes.result())
        good = scored(outcomes)
        self._order.finish(group.position, rewards := rewards_of(good))
        if self._pilot:
            self._pilot.note(group.version, index, rewards)
        not_taken = await self._send(group.position, task, good) if good else []
        for failure in not_taken:
            self._runner.count(failure)
        if len(not_taken) < len(good):
            self._failures.clear()
        else:
            self._failures.append(next(each for each in [*outcomes, *not_taken] if isinstance(each, Failed)))
        await self._refresh()

    async def _send(self, position: int, task: str, good: list[Scored]) -> list[Failed]:
        """Post a group. Returns a failure for each of its rollouts that the server did not take."""
        left_out = self._runner.left_out.total()
        metrics = mean_metrics(each.metrics for each in good) | {"left_out": left_out - self._left_out_posted}
        if self._validator and (score := self._validator.scores.get(self._state.step)) is not None:
            metrics["validation_score"] = score
        # Send our place in the task order with the group, so that a resumed script goes on from there.
        progress = self._order.progress() | {"group_size": self._group_size}
        progress |= {"lowest": self._runner.scoring.lowest, "scale": self._plan.scale}
        metadata = {_PROGRESS: progress} | (self._pilot.progress() if self._pilot else {})
        bookkeeping = {"batch_id": position, "task": task, "run_metadata": metadata}
        bookkeeping["good_step"] = self._pilot and self._pilot.good_step
        rollouts, feedback = [each.rollout for each in good], [each.feedback for each in good]
        try:
            receipt: Receipt = await self._run._send(
                self._run._step(rollouts, feedback, metrics, **bookkeeping)
            )
        except ArborError as error:
            if error.status == InvalidInput.status:
                return [Failed("refused", error)] * len(good)
            if error.status == 404 and not await self._has_calls(good[0]):
                return [NO_CALL] * len(good)
            raise
        self._left_out_posted = left_out
        if self._pilot and receipt.outcome == "skipped":
            self._pilot.why_skipped = receipt.reason
        return [NO_CALL] * receipt.empty

    async def _has_calls(self, outcome: Scored) -> bool:
        return not isinstance(outcome.rollout, str) or bool(await self._run.episode(outcome.rollout))

    async def _steer(self) -> None:
        """Let the pilot act. If it replaces the weights, the groups under way come from the wrong ones."""
        if self._pilot and await self._pilot.after_step(
            self._state, self._group_size, self._wait_for_trainer
        ):
            await cancel_all(group.outcomes for group in self._groups)
            self._order.put_back([group.position for group in self._groups])
            self._groups.clear()
            await self._refresh()
            if self._validator:
                await self._validator.abandon_after(self._state.changes[-1]["restored_step"])
            await self._validate_if_due()

    def _figures(self) -> dict[str, float | None]:
        return {
            "reward": self._state.metrics.get("reward"),
            "teacher_kl": self._state.metrics.get("teacher_kl"),
            "left_out": self._runner.left_out.total() or None,
            "failed": self._runner.failed.total() or None,
        }
