"""Merging many small jobs into few, where each has a fixed cost: a request, or a sync of the disk."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

Job = TypeVar("Job")
Outcome = TypeVar("Outcome")
Answer = TypeVar("Answer")


class Batcher(Generic[Job, Outcome]):
    """Has one batch under way at a time. The jobs that are added meanwhile all go into the next."""

    def __init__(self, perform: Callable[[list[Job]], Awaitable[Outcome]]) -> None:
        self._perform = perform
        self._jobs: list[Job] = []
        self._batch: asyncio.Task[Outcome] | None = None

    def add(self, job: Job) -> tuple[asyncio.Task[Outcome], int]:
        """Returns the job's batch, which callers share and so must not cancel, and its place in that."""
        if not (self._jobs and self._batch):
            self._batch = asyncio.create_task(self._perform_after(self._batch))
            # Read the batch's error, or asyncio would log it once all its callers were cancelled.
            self._batch.add_done_callback(lambda done: done.cancelled() or done.exception())
        self._jobs.append(job)
        return self._batch, len(self._jobs) - 1

    async def answer(self: "Batcher[Job, list[Answer]]", job: Job) -> Answer:
        """The job's own part of its batch's outcome. The job is performed even if the caller is cancelled."""
        batch, place = self.add(job)
        return (await asyncio.shield(batch))[place]

    async def _perform_after(self, previous: asyncio.Task[Outcome] | None) -> Outcome:
        if previous:
            await asyncio.wait([previous])
        jobs, self._jobs = self._jobs, []
        return await self._perform(jobs)
