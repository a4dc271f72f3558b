"""Saving a run: named and periodic checkpoints for its user, and the state that recovery starts from."""

import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from arbor.config.run import RunOptions
from arbor.errors import ArborError, ProcessFailed, as_arbor_error
from arbor.runs.facilities import Facilities
from arbor.runs.journal import Journal
from arbor.runs.shelf import Shelf
from arbor.store.folders import discard, write_manifest
from arbor.store.records import Checkpoint
from arbor.store.storage import Storage

log = logging.getLogger(__name__)

# Saves of the state are at least this many times their own duration apart.
_WORK_PER_SAVE = 25

# Has the trainer fill a folder.
Write = Callable[[Path], Awaitable[object]]


@dataclass(eq=False)
class CheckpointRequest:
    name: str
    # It is saved when this step has been trained.
    step: int
    metadata: dict[str, Any] = field(default_factory=dict)
    done: bool = False
    error: ArborError | None = None


class Saver:
    """A failure to save leaves the run alive. Only the trainer's death is raised, to be tried again."""

    def __init__(
        self, journal: Journal, options: RunOptions, shared: Facilities, state: Write, checkpoint: Write
    ) -> None:
        self._journal, self._options, self._config = journal, options, shared.config
        self._write_state, self._write_checkpoint = state, checkpoint
        self._folders, self._shelf = shared.storage.folders, Shelf(journal, shared.storage)
        self._next_state_at = time.monotonic() + self._config.training.save_seconds
        self._published_at = 0.0
        # What has been tried, with or without success.
        self._state_step = self._periodic_step = 0

    async def save_requested(self, request: CheckpointRequest) -> None:
        checkpoint = Checkpoint(request.step, time.time(), request.metadata)
        request.error = await _outcome(self.keep(request.name, checkpoint), request.name)
        request.done = True
        self._journal.changes.notify()

    def periodic_is_due(self) -> bool:
        record, every = self._journal.record, self._options.save_steps
        step = record.policy_version
        new = step > self._periodic_step and _periodic_name(step) not in record.checkpoints
        return every is not None and step % every == 0 and new

    async def save_periodic(self) -> None:
        step = self._journal.record.policy_version
        name, checkpoint = _periodic_name(step), Checkpoint(step, time.time(), periodic=True)
        self._report(await _outcome(self.keep(name, checkpoint), name), "a periodic checkpoint")
        self._periodic_step = step

    def step_published(self) -> None:
        """The state is saved only just after a step, when the trainer would be waiting for samples anyway."""
        self._published_at = time.monotonic()

    def state_is_due(self, parking: bool) -> bool:
        record = self._journal.record
        unsaved = record.policy_version > max(self._state_step, record.saved_step or 0)
        return unsaved and (parking or self._published_at >= self._next_state_at)

    async def save_state(self) -> None:
        started = time.monotonic()
        self._report(await _outcome(self._state(), "for recovery"), "the state for recovery")
        self._state_step, now = self._journal.record.policy_version, time.monotonic()
        self._next_state_at = now + max(self._config.training.save_seconds, _WORK_PER_SAVE * (now - started))

    def _report(self, error: ArborError | None, what: str) -> None:
        if error:
            log.warning("Run %s: %s", self._journal.record.id, error)
            self._journal.warn(f"{what} could not be saved ({error.code}); the server's log has the cause")

    async def _state(self) -> None:
        record = self._journal.record
        await self._write(self._folders.state(record.id, record.policy_version), self._write_state)
        self._journal.update(saved_step=record.policy_version)
        if record.saved_step is not None:
            await discard(self._folders.state(record.id, record.saved_step))

    async def keep(self, name: str, checkpoint: Checkpoint, write: Write | None = None) -> None:
        """Save the weights as they are now, whatever step `checkpoint` names."""
        self._shelf.require_unused(name)
        await self._write(self._shelf.folder(name), write or self._write_checkpoint)
        self._shelf.add(name, replace(checkpoint, step=self._journal.record.policy_version))
        if not checkpoint.snapshot:
            log.info("Run %s: saved %s", self._journal.record.id, self._shelf.folder(name))
        await self._shelf.trim(self._options.save_total_limit, self._config.limits.snapshots)

    async def _write(self, folder: Path, write: Write) -> None:
        async with self._folders.writing(folder, sync=True) as staging:
            await write(staging)
            write_manifest(staging, self._journal.record)


def _periodic_name(step: int) -> str:
    return f"checkpoint-{step}"


async def _outcome(saving: Awaitable[None], name: str) -> ArborError | None:
    try:
        await saving
    except ProcessFailed:
        raise
    except (ArborError, OSError) as error:
        cause = as_arbor_error(error)
        return type(cause)(f"saving the checkpoint {name} failed: {cause}")
    return None


def fail_keeping_state(journal: Journal, storage: Storage, cause: ArborError) -> None:
    """End a run as failed. Its last saved state becomes a checkpoint, from which a new run can go on."""
    record, folders = journal.record, storage.folders
    step, name = record.saved_step, f"saved-{record.saved_step}"
    if not step or name in record.checkpoints:
        return journal.update(state="failed", error=str(cause))
    checkpoints = record.checkpoints | {name: Checkpoint(step, time.time())}
    journal.update(state="failed", error=str(cause), checkpoints=checkpoints)
    with contextlib.suppress(OSError):
        folders.checkpoint(record.id, name).parent.mkdir(exist_ok=True)
        folders.state(record.id, step).rename(folders.checkpoint(record.id, name))
    return None
