"""Saving a run: named and periodic checkpoints for its user, and the state that recovery starts from."""

import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from arbor.config.run import RunOptions
from arbor.errors import ArborError, InvalidInput, ProcessFailed, as_arbor_error
from arbor.runs.journal import Journal
from arbor.store.folders import discard, write_manifest
from arbor.store.records import Checkpoint, RunRecord
from arbor.store.storage import Storage

log = logging.getLogger(__name__)

# Saves of the state are at least this many times their own duration apart.
_WORK_PER_SAVE = 25


@dataclass(eq=False)
class CheckpointRequest:
    name: str
    # It is saved when this step has been trained.
    step: int
    metadata: dict[str, Any] = field(default_factory=dict)
    done: bool = False
    error: ArborError | None = None


def run_built_on(folder: Path, storage: Storage) -> RunRecord | None:
    """A run that has this checkpoint as its base model, and so needs it to stay as it is."""
    runs = (run for run in storage.database.runs() if run.started or run.live)
    return next((run for run in runs if Path(run.model) == folder.resolve()), None)


class Saver:
    """A failure to save leaves the run alive. Only the trainer's death is raised, to be tried again."""

    def __init__(
        self,
        journal: Journal,
        options: RunOptions,
        storage: Storage,
        save_seconds: float,
        save: Callable[[Path], Awaitable[object]],
    ) -> None:
        self._journal, self._options, self._storage, self._save = journal, options, storage, save
        self._folders, self._save_seconds = storage.folders, save_seconds
        self._next_state_at = time.monotonic() + save_seconds
        self._published_at = 0.0
        # What has been tried, with or without success.
        self._state_step = journal.record.saved_step or 0
        self._periodic_step = 0

    async def save_requested(self, request: CheckpointRequest) -> None:
        request.error = await _outcome(self._checkpoint(request.name, request.metadata), request.name)
        request.done = True
        self._journal.changes.notify()

    def periodic_is_due(self) -> bool:
        record, every = self._journal.record, self._options.save_steps
        step = record.policy_version
        new = step > self._periodic_step and _periodic_name(step) not in record.checkpoints
        return every is not None and step % every == 0 and new

    async def save_periodic(self) -> None:
        step = self._journal.record.policy_version
        name = _periodic_name(step)
        self._report(await _outcome(self._checkpoint(name, {}, periodic=True), name), "a periodic checkpoint")
        self._periodic_step = step

    def step_published(self) -> None:
        """The state is saved only just after a step, when the trainer would be waiting for samples anyway."""
        self._published_at = time.monotonic()

    def state_is_due(self, parking: bool) -> bool:
        unsaved = self._journal.record.policy_version > self._state_step
        return unsaved and (parking or self._published_at >= self._next_state_at)

    async def save_state(self) -> None:
        started = time.monotonic()
        self._report(await _outcome(self._state(), "for recovery"), "the state for recovery")
        self._state_step, now = self._journal.record.policy_version, time.monotonic()
        self._next_state_at = now + max(self._save_seconds, _WORK_PER_SAVE * (now - started))

    def _report(self, error: ArborError | None, what: str) -> None:
        if error:
            log.warning("Run %s: %s", self._journal.record.id, error)
            self._journal.warn(f"{what} could not be saved ({error.code}); the server's log has the cause")

    async def _state(self) -> None:
        record = self._journal.record
        await self._write(self._folders.state(record.id, record.policy_version))
        self._journal.update(saved_step=record.policy_version)
        if record.saved_step is not None:
            await discard(self._folders.state(record.id, record.saved_step))

    async def _checkpoint(self, name: str, metadata: dict[str, Any], periodic: bool = False) -> None:
        run_id = self._journal.record.id
        folder = self._folders.checkpoint(run_id, name)
        if folder.exists() and (other := run_built_on(folder, self._storage)):
            raise InvalidInput(f"run {other.id} is built on the checkpoint {name}; use another name")
        await self._write(folder)
        record = self._journal.record
        saved = {key: value for key, value in record.checkpoints.items() if key != name}
        saved[name] = Checkpoint(record.policy_version, time.time(), metadata, periodic)
        expired = self._expired(saved)
        self._journal.update(checkpoints={key: saved[key] for key in saved if key not in expired})
        await discard(*expired.values())

    def _expired(self, saved: dict[str, Checkpoint]) -> dict[str, Path]:
        periodic, limit = [name for name in saved if saved[name].periodic], self._options.save_total_limit
        old = periodic[:-limit] if limit else []
        folders = {name: self._folders.checkpoint(self._journal.record.id, name) for name in old}
        return {name: folder for name, folder in folders.items() if not run_built_on(folder, self._storage)}

    async def _write(self, folder: Path) -> None:
        async with self._folders.writing(folder, sync=True) as staging:
            await self._save(staging)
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
