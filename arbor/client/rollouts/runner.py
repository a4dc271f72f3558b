"""Running rollouts with a limit on how many run at once, and counting those that fail."""

import asyncio
import logging
import math
import time
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

from arbor.client.rollouts.outcomes import Attempt, Failed, Outcome, Rollouts, scored
from arbor.client.rollouts.scores import GroupScorer
from arbor.protocol.episodes import EpisodeName
from arbor.protocol.gathering import gather_or_cancel

log = logging.getLogger("arbor")

# An attempt is slow once it has taken this many times as long as most do, and this many seconds more.
_SLOW_FACTOR, _SLOW_SECONDS = 3, 2
# Where a device would otherwise idle, an attempt that others have overtaken is slow at this factor already.
_OVERTAKEN_FACTOR = 1.5
_DURATIONS_KEPT = 256
_STRAGGLER_SHARE = 0.25


class RolloutRunner:
    def __init__(self, rollouts: Rollouts, scoring: GroupScorer, concurrency: int) -> None:
        self.scoring, self._rollouts = scoring, rollouts
        self._room = asyncio.Semaphore(concurrency)
        # Limits the validation tasks that wait for the main semaphore, so training never queues behind all.
        self._room_to_validate = asyncio.Semaphore(concurrency)
        self._durations = deque[float](maxlen=_DURATIONS_KEPT)
        self._finished_at = -math.inf
        self._reported: set[tuple[str, type, bool]] = set()
        # Counts by cause: of rollouts that were left out, and of those that were scored as failures.
        self.left_out, self.failed = Counter[str](), Counter[str]()
        # Validation's unfinished tasks, the time when one last finished, and the longest that one took.
        self._validating, self._validated_at, self._longest_validation = 0, 0.0, 0.0

    async def roll_out(self, task: Any, episodes: list[EpisodeName], starts: list[float]) -> list[Outcome]:
        """Roll a task out as for training. `starts` holds the start times of running attempts."""
        outcomes = await self._attempt(task, episodes, partial(self._run, starts=starts))
        outcomes = await self.scoring.finish(task, outcomes, is_validation=False)
        for failure in (each for each in outcomes if isinstance(each, Failed)):
            self.count(failure, is_scored=bool(failure.rollout))
        return outcomes

    async def measure(self, task: Any, episodes: list[EpisodeName]) -> list[Outcome]:
        """Roll a held-out task out."""
        self._validating, self._validated_at = self._validating + 1, time.monotonic()
        try:
            async with self._room_to_validate:
                outcomes = await self._attempt(task, episodes, self._run_held_out)
            outcomes = await self.scoring.finish(task, outcomes, is_validation=True)
        finally:
            self._validating, self._validated_at = self._validating - 1, time.monotonic()
        for failure in (each for each in outcomes if isinstance(each, Failed)):
            self.count(failure, is_scored=True)
        return outcomes

    async def _attempt(
        self, task: Any, episodes: list[EpisodeName], run: Callable[[Attempt], Attempt]
    ) -> list[Outcome]:
        attempts = self._rollouts.attempts(task, episodes)
        try:
            return [outcome for part in await gather_or_cancel(map(run, attempts)) for outcome in part]
        finally:
            for attempt in attempts:
                attempt.close()  # Otherwise Python warns of a coroutine that never ran.

    async def _run_held_out(self, attempt: Attempt) -> list[Outcome]:
        async with self._room:
            began, outcomes = time.monotonic(), await attempt
        if scored(outcomes):
            self._longest_validation = max(self._longest_validation, time.monotonic() - began)
        return outcomes

    async def _run(self, attempt: Attempt, starts: list[float]) -> list[Outcome]:
        async with self._room:
            starts.append(began := time.monotonic())
            try:
                outcomes = await attempt
            finally:
                starts.remove(began)
        # Failed rollouts are not timed, since they would skew the estimate of how long a rollout takes.
        if scored(outcomes):
            self._finished_at = time.monotonic()
            self._durations.append(self._finished_at - began)
        return outcomes

    def only_stragglers_validate(self, tasks: int) -> bool:
        """Whether validation waits only for a few tasks, which have taken far longer than all others."""
        longest = max([self._longest_validation, *self._durations])
        is_stalled = time.monotonic() - self._validated_at > _SLOW_FACTOR * longest + _SLOW_SECONDS
        return bool(longest) and is_stalled and self._validating <= math.ceil(_STRAGGLER_SHARE * tasks)

    def slow_if_begun_before(self, is_impatient: bool) -> float:
        if not self._durations:
            return -math.inf
        now, usual = time.monotonic(), median(self._durations)
        # When nothing finishes, as during a restart of the server, no attempt is being overtaken.
        overtaken = min(now - _OVERTAKEN_FACTOR * usual, self._finished_at) if is_impatient else -math.inf
        return max(overtaken, now - _SLOW_FACTOR * usual - _SLOW_SECONDS)

    def count(self, failure: Failed, is_scored: bool = False) -> None:
        """Count a failed rollout. The first failure of each kind is logged, with its traceback."""
        (self.failed if is_scored else self.left_out)[failure.why] += 1
        if (kind := (failure.why, type(failure.error), is_scored)) not in self._reported:
            self._reported.add(kind)
            what = "scores a rollout as a failure" if is_scored else "leaves a rollout out"
            traceback = failure.error if failure.why == "raised" else None
            log.warning(
                "Arbor %s, and will only count others like it: %s", what, failure.error, exc_info=traceback
            )
