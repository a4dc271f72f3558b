"""Running attempts: so many at once, for so long, and keeping count of those that fail."""

import asyncio
import logging
import math
import time
from collections import Counter, deque
from statistics import median
from typing import Any

from arbor.client.threads import gather
from arbor.client.training.outcomes import Attempt, Failed, Outcome, Rollouts
from arbor.client.training.scores import Scoring

log = logging.getLogger("arbor")

# An attempt is slow once it has taken this many times as long as most do, and this many seconds more.
_SLOW_FACTOR, _SLOW_SECONDS = 3, 2
_DURATIONS_KEPT = 256


class Runner:
    def __init__(self, rollouts: Rollouts, scoring: Scoring, concurrency: int, timeout: float | None) -> None:
        self._scoring = scoring
        self._rollouts, self._room, self._timeout = rollouts, asyncio.Semaphore(concurrency), timeout
        self._durations = deque[float](maxlen=_DURATIONS_KEPT)
        self._reported: set[tuple[str, type]] = set()
        self.left_out = Counter[str]()

    async def roll_out(
        self, task: Any, count: int, is_validation: bool = False, starts: list[float] | None = None
    ) -> list[Outcome]:
        """`starts` is kept filled with the times at which the attempts under way began."""
        attempts = self._rollouts.attempts(task, count, is_validation)
        starts = [] if starts is None else starts
        try:
            parts = await gather(
                self._run(attempt, count // len(attempts), starts, is_validation) for attempt in attempts
            )
        finally:
            for attempt in attempts:
                attempt.close()  # Python warns of one that was cancelled before it began.
        outcomes = await self._scoring.finish(
            task, [outcome for part in parts for outcome in part], is_validation
        )
        for outcome in outcomes:
            if isinstance(outcome, Failed):
                self.count(outcome)
        return outcomes

    async def _run(
        self, attempt: Attempt, rollouts: int, starts: list[float], is_validation: bool
    ) -> list[Outcome]:
        async with self._room:
            starts.append(began := time.monotonic())
            try:
                async with asyncio.timeout(self._timeout):
                    outcomes = await attempt
            except TimeoutError:
                error = TimeoutError(f"a rollout took longer than rollout_timeout, {self._timeout} s")
                return [Failed("timed_out", error)] * rollouts
            finally:
                starts.remove(began)
        # Failures and validation say little of how long a training rollout takes.
        if not is_validation and not all(isinstance(outcome, Failed) for outcome in outcomes):
            self._durations.append(time.monotonic() - began)
        return outcomes

    def slow_if_begun_before(self) -> float:
        if not self._durations:
            return -math.inf
        return time.monotonic() - _SLOW_FACTOR * median(self._durations) - _SLOW_SECONDS

    def count(self, failure: Failed) -> None:
        """The first failure of each kind is logged, with its traceback."""
        self.left_out[failure.why] += 1
        if (kind := (failure.why, type(failure.error))) not in self._reported:
            self._reported.add(kind)
            message = "Arbor leaves a rollout out, and will only count others like it: %s"
            log.warning(message, failure.error, exc_info=failure.error if failure.why == "raised" else None)
