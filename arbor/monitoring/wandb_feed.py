"""Sending runs' metrics from the database to W&B upload processes, so that training never waits for them."""

import asyncio
import importlib.util
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from arbor.algorithms.metrics import means
from arbor.algorithms.rollouts import Group
from arbor.config.run import RunOptions
from arbor.config.server import Timeouts
from arbor.errors import ArborError
from arbor.processes.process import Process
from arbor.processes.sites import python
from arbor.processes.supervisor import Assignment, Supervisor
from arbor.processes.waiting import race, raise_on_failure
from arbor.protocol.tracking import Entry, FeedEnd
from arbor.runs.grpo.transcripts import with_advantages
from arbor.runs.journal import Journal
from arbor.runs.phases import Lifecycle
from arbor.sampling.models.model import Model
from arbor.store.database import Database

MAX_LOGGED_COMPLETIONS = 256
# How long a W&B upload may go on after its run has ended or been suspended, and after the server stops.
_FINISH_SECONDS, _CLOSE_SECONDS = 600, 5


@dataclass(frozen=True)
class _Feed:
    journal: Journal
    options: RunOptions
    model: Model
    lifecycle: Lifecycle


class Trackers:
    def __init__(self, database: Database, storage: Path, supervisor: Supervisor, timeouts: Timeouts) -> None:
        self._database, self._groups, self._storage = database, database.groups, storage
        self._supervisor, self._timeouts = supervisor, timeouts
        self._tasks: dict[asyncio.Task[None], _Feed] = {}
        # The ids of the runs whose metrics are still being sent to W&B.
        self._followed: set[str] = set()
        self._closing = False

    def follow(self, journal: Journal, lifecycle: Lifecycle, options: RunOptions, model: Model) -> None:
        """Start logging a new or resumed run to W&B, if it asks for that, until it is suspended or ends."""
        if "wandb" not in options.report_to or journal.record.id in self._followed:
            return
        if not importlib.util.find_spec("wandb"):
            journal.warn("report_to has no effect: the server lacks wandb, which is Arbor's extra `wandb`")
            return
        self._followed.add(journal.record.id)
        feed = _Feed(journal, options, model, lifecycle)
        earlier = [task for task, other in self._tasks.items() if other.journal is journal]
        self._tasks[task := asyncio.create_task(self._track(feed, earlier))] = feed
        task.add_done_callback(self._tasks.pop)

    async def _track(self, feed: _Feed, earlier: list[asyncio.Task[None]]) -> None:
        if earlier:  # Let the run's previous upload process finish, so that two never write to one W&B run.
            await asyncio.wait(earlier)
        record, socket = feed.journal.record, FeedEnd()
        command = python("arbor.monitoring.wandb_tracker", socket.address)
        # The run's name and options go through the environment, since any account can read a command line.
        environment = {
            "ARBOR_WANDB_ARGUMENTS": json.dumps(self._arguments(feed)),
            "WANDB_ERROR_REPORTING": "false",
        }
        assignment = Assignment(record.model, {record.id}, {record.owner})
        process = self._supervisor.start("tracker", command, assignment, environment, owns=socket.folder)
        try:
            try:
                await race(self._feed(feed, socket, process), raise_on_failure(process.failure))
            finally:
                self._followed.remove(record.id)
            process.expect_exit()
            await socket.reply(None)
            await asyncio.wait([process.failure], timeout=_FINISH_SECONDS)
        except ArborError as error:
            feed.journal.warn(
                "nothing reaches wandb, and training goes on; the tracker's log says why", error
            )
        finally:
            socket.close()
            await process.stop()

    def _arguments(self, feed: _Feed) -> dict[str, object]:
        record = feed.journal.record
        return {
            "id": record.id,
            "name": record.id,
            "project": os.getenv("WANDB_PROJECT", "arbor"),
            "dir": os.getenv("WANDB_DIR", str(self._storage)),
            "config": {"model": record.model, "kind": record.kind} | record.options,
        } | record.wandb_arguments

    async def _feed(self, feed: _Feed, socket: FeedEnd, process: Process) -> None:
        """Send each training step's metrics to the W&B upload process, until the run is suspended or ends."""
        last = await process.starting(socket.request(), self._timeouts.start)
        while entry := await self._entry_after(last, feed):
            await socket.reply(entry)
            last = await socket.request()

    async def _entry_after(self, last: int, feed: _Feed) -> Entry | None:
        journal, every = feed.journal, feed.options.steps_per_log
        due = (last // every + 1) * every
        await journal.changes.until(
            lambda: (
                journal.record.policy_version >= due
                or not journal.record.live
                or feed.lifecycle.phase.is_parked
                or self._closing
            )
        )
        if not (steps := self._database.steps(journal.record.id, last, due - last)):
            return None
        step, metrics = steps[-1].step, means(each.metrics for each in steps)
        if not feed.options.log_completions:
            return Entry(step, metrics, [])
        try:
            groups = await self._groups.of_step(journal.record.id, step)
        except FileNotFoundError:  # The rollouts were deleted to save space while being read.
            groups = {}
        return Entry(step, metrics, await asyncio.to_thread(_completions, step, groups, feed))

    async def close(self) -> None:
        self._closing = True
        for feed in self._tasks.values():
            feed.journal.changes.notify()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_CLOSE_SECONDS)


def _completions(step: int, groups: dict[int, Group], feed: _Feed) -> list[list[object]]:
    """The rows of W&B's table of completions: one for each model call in a training step's rollouts."""
    decode = feed.model.chat.vocabulary.text
    rows: Iterator[list[object]] = (
        [
            step,
            number,
            decode(sample.turn.prompt),
            decode(sample.turn.completion),
            entry.rollout.total_reward,
            advantage,
        ]
        for number, entries in with_advantages(groups, feed.options).items()
        for entry in entries
        for sample, advantage in zip(entry.rollout.samples, entry.advantages.tolist(), strict=True)
    )
    return list(islice(rows, MAX_LOGGED_COMPLETIONS))
