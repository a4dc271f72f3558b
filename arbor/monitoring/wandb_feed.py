"""Sending runs' metrics from the database to W&B upload processes, so that training never waits for them."""

import asyncio
import importlib.util
import json
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from msgspec import to_builtins

from arbor.algorithms.metrics import means
from arbor.algorithms.rollouts import Group
from arbor.config.run import RunOptions
from arbor.config.server import Timeouts
from arbor.errors import ArborError
from arbor.processes.process import Process
from arbor.processes.sites import python
from arbor.processes.supervisor import Assignment, Supervisor
from arbor.processes.waiting import race, raise_on_failure
from arbor.protocol.tracking import AXIS, Entry, FeedEnd, Progress
from arbor.runs.grpo.transcripts import with_advantages
from arbor.runs.journal import Journal
from arbor.runs.phases import Lifecycle, Phase
from arbor.sampling.models.model import Model
from arbor.store.database import Database
from arbor.store.records import RunRecord, StepRecord

MAX_LOGGED_COMPLETIONS = 256
# How long a W&B upload may go on after its run has ended or been suspended, and after the server stops.
_FINISH_SECONDS, _CLOSE_SECONDS = 600, 5
# What `wandb.Settings` refuses: these characters in a run's id and in a project, and longer projects or tags.
_NOT_IN_ID, _NOT_IN_PROJECT = re.compile("[:;,#?/']"), re.compile(r"[/\\#?%:]")
_PROJECT_LENGTH, _TAG_LENGTH = 128, 64


@dataclass
class _Feed:
    """What W&B still lacks of one run, for as long as `journal` writes that run's record."""

    journal: Journal
    lifecycle: Lifecycle
    options: RunOptions
    model: Model
    database: Database
    # The entry that was sent last.
    last: Entry

    def is_stopped(self) -> bool:
        """Whether the server is stopping, or has resumed the run with another journal."""
        return self.lifecycle.phase is Phase.STOPPED

    def is_over(self) -> bool:
        return self.is_stopped() or not self.journal.record.live

    def is_resting(self) -> bool:
        return self.is_over() or self.lifecycle.phase.is_parked

    async def news(self, unless: Callable[[], bool]) -> Entry | None:
        """Wait for something that W&B lacks. Returns None if there is nothing and `unless()` holds."""
        while not (entry := self._unsent()) and not unless():
            await self.journal.changes.next()
        return entry

    def _unsent(self) -> Entry | None:
        record, sent = self.journal.record, self.last.progress
        steps, stored = self._due_steps(), self.database.evaluations.of_run(record.id)
        evaluations = [each for each in stored if each.created_at > sent.evaluated_at]
        points = [means(each.metrics for each in steps) | {AXIS: steps[-1].step}] if steps else []
        for each in evaluations:
            metrics = {f"validation/{name}": value for name, value in each.metrics.items()}
            points.append(metrics | {AXIS: each.policy_version})
        for number, change in enumerate(record.changes[sent.changes :], sent.changes + 1):
            points.append({"change": number, AXIS: change.step})
        config = {"model": record.model, "kind": record.kind} | record.loop_options | record.options_in_effect
        summary = {
            "best_evaluation": to_builtins(record.best_evaluation),
            "changes": [f"step {change.step}: {change.text}" for change in record.changes],
            "verdict": to_builtins(record.verdict),
        }
        if not points and config == self.last.config and summary == self.last.summary:
            return None
        progress = Progress(
            step=steps[-1].step if steps else sent.step,
            evaluated_at=max((each.created_at for each in evaluations), default=sent.evaluated_at),
            changes=len(record.changes),
        )
        return Entry(progress, config, summary, points)

    def _due_steps(self) -> list[StepRecord]:
        """The steps to average into the next point: `logging_steps` of them, or fewer if the run rests."""
        record, sent, every = self.journal.record, self.last.progress.step, self.options.steps_per_log
        due = (sent // every + 1) * every
        if self.is_resting():
            due = min(due, record.policy_version)
        return self.database.steps(record.id, sent, due - sent) if sent < due <= record.policy_version else []

    async def send(self, socket: FeedEnd) -> None:
        """Answer a tracker that has made its first request, until the run rests and W&B has all of it."""
        while entry := await self.news(unless=self.is_resting):
            if self.options.log_completions and entry.progress.step > self.last.progress.step:
                entry.completions = await self._completions(entry.progress.step)
            await socket.reply(entry)
            await socket.request()
            self.last = entry

    async def _completions(self, step: int) -> list[list[object]]:
        record = self.journal.record
        try:
            groups = await self.database.groups.of_step(record.id, step)
        except FileNotFoundError:  # The rollouts were deleted to save space while being read.
            return []
        return await asyncio.to_thread(_table_rows, step, groups, record.options_at(step), self.model)


class Trackers:
    def __init__(self, database: Database, storage: Path, supervisor: Supervisor, timeouts: Timeouts) -> None:
        self._database, self._storage = database, storage
        self._supervisor, self._timeouts = supervisor, timeouts
        self._tasks: dict[asyncio.Task[None], _Feed] = {}

    def follow(self, journal: Journal, lifecycle: Lifecycle, options: RunOptions, model: Model) -> None:
        """Log a run to W&B, if it asks for that, until it ends or is stopped, or its tracker fails."""
        if "wandb" not in options.report_to or any(feed.journal is journal for feed in self._tasks.values()):
            return
        if not importlib.util.find_spec("wandb"):
            journal.warn("report_to has no effect: the server lacks wandb, which is Arbor's extra `wandb`")
            return
        feed = _Feed(journal, lifecycle, options, model, self._database, Entry(Progress()))
        earlier = [
            task for task, other in self._tasks.items() if other.journal.record.id == journal.record.id
        ]
        self._tasks[task := asyncio.create_task(self._track(feed, earlier))] = feed
        task.add_done_callback(self._tasks.pop)

    async def _track(self, feed: _Feed, earlier: list[asyncio.Task[None]]) -> None:
        if earlier:  # Let the run's previous upload process finish, so that two never write to one W&B run.
            await asyncio.wait(earlier)
        try:
            await self._upload(feed)
            # A parked run keeps no process, yet it can be evaluated, or be woken to train on.
            while await feed.news(unless=feed.is_over) and not feed.is_stopped():
                await self._upload(feed)
        except (ArborError, OSError) as error:
            if not feed.is_stopped():  # A stopped journal would store its stale record over the newer one.
                warning = "nothing reaches wandb, and training goes on; the tracker's log says why"
                feed.journal.warn(warning, error)

    async def _upload(self, feed: _Feed) -> None:
        """Run one tracker process, until the run rests and W&B has all of it."""

        async def send(process: Process) -> None:
            feed.last = Entry(await process.starting(socket.request(), self._timeouts.start))
            await feed.send(socket)

        with TemporaryDirectory(dir=self._storage / "wandb", ignore_cleanup_errors=True) as scratch:
            record, socket = feed.journal.record, FeedEnd()
            command = python("arbor.monitoring.wandb_tracker", socket.address)
            assignment = Assignment(record.model, {record.id}, {record.owner})
            environment = self._environment(record, scratch)
            process = self._supervisor.start("tracker", command, assignment, environment, owns=socket.folder)
            try:
                await race(send(process), raise_on_failure(process.failure))
                process.expect_exit()
                await socket.reply(None)
                await asyncio.wait([process.failure], timeout=_FINISH_SECONDS)
            finally:
                socket.close()
                await process.stop()

    def _environment(self, record: RunRecord, scratch: str) -> dict[str, str]:
        # A table of completions passes through TMPDIR and each of these folders, and it holds users' text.
        folders = {
            "WANDB_DIR": self._storage,
            "WANDB_DATA_DIR": self._storage / "wandb" / "data",
            "WANDB_CACHE_DIR": self._storage / "wandb" / "cache",
        }
        return {name: os.getenv(name) or str(folder) for name, folder in folders.items()} | {
            "TMPDIR": scratch,
            "WANDB_ERROR_REPORTING": "false",
            # The run's name goes through the environment, since any account can read a command line.
            "ARBOR_WANDB_ARGUMENTS": json.dumps(_init_arguments(record)),
        }

    async def close(self) -> None:
        """Give the last uploads a moment. The caller has stopped the runs, which ends their feeds."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_CLOSE_SECONDS)


def _init_arguments(record: RunRecord) -> dict[str, Any]:
    """The arguments for `wandb.init`. Whatever wandb accepts stays as it is, so a run keeps its W&B id."""
    arguments: dict[str, Any] = {
        "name": record.name or record.id,
        "project": os.getenv("WANDB_PROJECT") or "arbor",
    }
    arguments |= record.wandb_arguments
    if tags := arguments.get("tags"):
        arguments["tags"] = [tag[:_TAG_LENGTH] for tag in tags]
    project = _NOT_IN_PROJECT.sub("-", arguments["project"])[:_PROJECT_LENGTH]
    return arguments | {"id": _NOT_IN_ID.sub("-", record.id), "project": project}


def _table_rows(step: int, groups: dict[int, Group], options: RunOptions, model: Model) -> list[list[object]]:
    """The rows of W&B's table of completions: one for each model call in a training step's rollouts."""
    decode = model.chat.vocabulary.text
    rows: Iterator[list[object]] = (
        [
            step,
            number,
            decode(sample.turn.prompt),
            decode(sample.turn.completion),
            entry.rollout.total_reward,
            advantage,
        ]
        for number, entries in with_advantages(groups, options).items()
        for entry in entries
        for sample, advantage in zip(entry.rollout.samples, entry.advantages.tolist(), strict=True)
    )
    return list(islice(rows, MAX_LOGGED_COMPLETIONS))
