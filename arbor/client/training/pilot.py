"""What `arbor.train` does between steps: it rolls a collapse back, tries rates, and stops an idle run."""

import math
import random
import sys
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from statistics import fmean, stdev
from typing import Any

from tqdm.auto import tqdm

from arbor.client.evaluation.identity import digest_of
from arbor.client.rollouts.runner import RolloutRunner
from arbor.client.rollouts.scores import rewards_of
from arbor.client.run import AsyncRun
from arbor.client.training.health import Health, Scale, Tried, rate_after_collapse
from arbor.client.training.notices import trained_nothing, why_no_signal
from arbor.errors import NothingToLearn
from arbor.protocol.episodes import EpisodeName, trial_checkpoint
from arbor.protocol.gathering import gather_or_cancel
from arbor.protocol.run_state import RunState

# A run stops if it has trained nothing on this many groups, or on twice its tasks but at least the second.
_MOST_IDLE_GROUPS, _FEWEST_IDLE_GROUPS = 64, 32
# A trial trains this many steps at each rate, and its rates lie this factor apart.
_TRIAL_STEPS, _RATE_FACTOR = 3, 3
# A trial scores three rates, each on this share of the groups that the run has left, within these bounds.
_TRIAL_SHARE, _FEWEST_TRIAL_TASKS, _MOST_TRIAL_TASKS = 0.13, 2, 32
# A trial leaves the default rate only for one that wins by this many standard errors.
_CLEAR_WIN = 1.5


class Pilot:
    def __init__(
        self,
        run: AsyncRun,
        state: RunState,
        runner: RolloutRunner,
        tasks: Sequence[Any],
        steps: int,
        scale: str,
    ) -> None:
        """`scale` is a digest of the reward and of how rollouts are sampled."""
        self._run, self._runner, self._tasks, self._steps = run, runner, tasks, steps
        self._scale = scale
        self._digest_of_task = cache(lambda index: index < len(tasks) and digest_of(tasks[index]))
        progress = state.metadata.get("health", {})
        health = Health(progress.get("good_step", 0), progress.get("reference", []))
        if progress.get("identity") != self._identity_of(health):
            health = Health(state.policy_version)
        # A replay cannot begin before a rebuilt step, and a trial leaves the steps from before it alone.
        fresh_start = max(
            (each["step"] for each in state.changes if _begins_afresh(each)), default=health.good_step
        )
        self._health = Health(fresh_start) if fresh_start > health.good_step else health
        self._accepted_before = state.groups["accepted"]
        # The server's reason for skipping the latest group that it skipped.
        self.why_skipped: str | None = None

    @property
    def good_step(self) -> int:
        return self._health.good_step

    def progress(self) -> dict[str, Any]:
        """What a later call needs, for the run's metadata."""
        health = {
            "identity": self._identity_of(self._health),
            "good_step": self.good_step,
            "reference": self._health.reference,
        }
        return {"health": health}

    def _identity_of(self, health: Health) -> str:
        """Rewards from an earlier call count only if it had the same tasks, and scored them the same way."""
        tasks = [self._digest_of_task(each.task) for each in health.reference]
        return digest_of([self._run.job_id, self._scale, tasks])

    def note(self, version: int, task: int, rewards: list[float]) -> None:
        if rewards:
            self._health.note(Tried.of(version, task, rewards))

    async def after_step(
        self, state: RunState, group_size: int, catch_up: Callable[[], Awaitable[None]]
    ) -> bool:
        """Look at the run once a step has all its groups. Returns whether its weights were replaced.

        `catch_up` waits until the run's steps are trained.
        """
        self._raise_if_idle(state)
        rate, default = state.options["learning_rate"], state.default_learning_rate
        assert default
        # With a teacher, or with no group to compare within, equal rewards do not stop the learning.
        scoring = self._runner.scoring
        can_stick = group_size > 1 and state.options["baseline"] == "group" and not scoring.teaches
        scale = Scale(scoring.lowest, scoring.attainable_score if can_stick else -math.inf, rate / default)
        awaits_trial = _awaits_trial(state)
        if self._health.is_suspect(scale, may_advance=not awaits_trial):
            tasks = [self._tasks[each.task] for each in self._health.reference]
            if cause := self._health.diagnose(await self._rewards_on(tasks, 0, group_size), scale):
                reason = f"the policy collapsed: {cause}"
                return await self._rebuild("roll_back", rate_after_collapse(rate, default), reason)
        if awaits_trial and state.groups["accepted"] > state.groups["skipped"]:
            planned = self._steps - self.good_step
            # During a warmup every rate is small, so the highest would win whatever it does later.
            warmup = max(0, state.options["warmup_steps"] - state.earlier_steps - self.good_step)
            if state.step - self.good_step >= warmup + min(_TRIAL_STEPS, planned // 3):
                await catch_up()
                return await self._try_rates(rate, planned * state.options["groups_per_step"], group_size)
        return False

    def _raise_if_idle(self, state: RunState) -> None:
        groups = state.groups["accepted"] - self._accepted_before
        patience = min(_MOST_IDLE_GROUPS, max(_FEWEST_IDLE_GROUPS, 2 * len(self._tasks)))
        if trained_nothing(state) and groups >= patience:
            raise NothingToLearn(
                f"training stops at step {state.step}, since none of {groups} groups had a signal to learn "
                f"from: {why_no_signal(state) or self.why_skipped}"
            )

    async def _try_rates(self, rate: float, planned_groups: int, group_size: int) -> bool:
        """Climb from the run's rate while that clearly pays, or else look one rung down."""
        count = min(_MOST_TRIAL_TASKS, max(_FEWEST_TRIAL_TASKS, int(_TRIAL_SHARE * planned_groups)))
        indices = random.Random(0).sample(range(len(self._tasks)), min(count, len(self._tasks)))
        tasks = [self._tasks[indices[place % len(indices)]] for place in range(count)]
        rewards = {rate: await self._rewards_on(tasks, 0, group_size)}
        best, factor = rate, float(_RATE_FACTOR)
        for number in (1, 2):
            other = float(f"{best * factor:.2g}")
            await self._run._rebuild("try_rate", other, number=number)
            rewards[other] = await self._rewards_on(tasks, number, group_size)
            if _clearly_wins(self._merits(rewards[other]), self._merits(rewards[best])):
                best = other
            else:
                factor = 1 / _RATE_FACTOR
        scores = ", ".join(
            f"{fmean(self._merits(rewards[each])):.3g} at {each:g}" for each in sorted(rewards)
        )
        return await self._rebuild("adopt_rate", best, f"a trial of rates scored {scores}")

    def _merits(self, rewards: list[list[float]]) -> list[float]:
        """Each task's mean reward. A stuck task gets the lowest, as a high rate grabs partial credit."""
        scoring = self._runner.scoring
        tried = [Tried.of(0, 0, each or [scoring.lowest]) for each in rewards]
        return [scoring.lowest if each.is_stuck(scoring.attainable_score) else each.mean for each in tried]

    async def _rewards_on(self, tasks: list[Any], trial: int, group_size: int) -> list[list[float]]:
        """Each task's rewards as training would see them, from a trial's weights or, for 0, the run's."""
        weights, samples = trial_checkpoint(trial), max(2, group_size)
        groups = await gather_or_cancel(
            self._runner.roll_out(task, EpisodeName.for_measuring(weights, number, samples), [])
            for number, task in enumerate(tasks)
        )
        return [rewards_of(self._runner.scoring.with_failures_scored(group)) for group in groups]

    async def _rebuild(self, action: str, rate: float, reason: str) -> bool:
        state = await self._run._rebuild(action, rate, reason=reason)
        change = state.changes[-1]
        tqdm.write(f"Step {change['step']}: {change['text']}", sys.stderr)
        if is_rebuilt := change["restored_step"] is not None:
            # Old rewards are forgotten, or a broken tool would have the run rolled back again and again.
            self._health = Health(change["step"])
        return bool(is_rebuilt)


def _begins_afresh(change: dict[str, Any]) -> bool:
    return change["restored_step"] is not None or "tries_rates" in change["options"]


def _awaits_trial(state: RunState) -> bool:
    """Whether the rate is to be found by a trial, and neither a trial nor a rollback has set it since."""
    is_set = state.option_sources["learning_rate"] in ("trial", "rollback")
    return bool(state.loop_options.get("tries_rates")) and not is_set


def _clearly_wins(merits: list[float], others: list[float]) -> bool:
    gains = [mine - other for mine, other in zip(merits, others, strict=True)]
    return fmean(gains) > _CLEAR_WIN * stdev(gains) / math.sqrt(len(gains))
