"""Saving a run: named and periodic checkpoints for its user, and the state that recovery starts from."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from arbor.config.run import RunOptions
from arbor.errors import ArborError, InvalidInput, ProcessFailed, as_arbor_error
from arbor.runs.checkpoints.index import CheckpointIndex
from arbor.runs.journal import Journal
from arbor.runs.trainer_lease import TrainerLease
from arbor.sampling.models.model import Model
from arbor.sampling.models.standalone import make_standalone, set_sampling
from arbor.store.folders import Folders, discard
from arbor.store.manifests import write_manifest
from arbor.store.records import Checkpoint

log = logging.getLogger(__name__)

# The recovery state is not saved again until this many times the last save's duration has passed.
_WORK_PER_SAVE = 25


class CheckpointSaver:
    """Writes a run's checkpoints, and the weights and optimizer state that it recovers from after a crash.

    `save` raises on any failure. The other methods raise only if the trainer has died, so that recovery
    retries them. They return or warn of any other failure, and the run lives on.
    """

    def __init__(
        self,
        journal: Journal,
        index: CheckpointIndex,
        trainer: TrainerLease,
        folders: Folders,
        model: Model,
        options: RunOptions,
        save_seconds: float,
    ) -> None:
        self._journal, self._index, self._trainer, self._folders = journal, index, trainer, folders
        self._model, self._options, self._save_seconds = model, options, save_seconds
        self._next_state_at = time.monotonic() + save_seconds
        # The training steps at which each kind of save was last tried, so that it is not tried twice.
        self._state_step = self._periodic_step = 0

    async def save(self, name: str, checkpoint: Checkpoint, optimizer: bool) -> None:
        """Save the current weights under `name`, and record `checkpoint` with the current training step."""
        self._index.require_unused(name)
        write_exact = partial(self._trainer.write_checkpoint, optimizer=optimizer)
        folder = self._index.folder(name)
        await self._write(folder, self._trainer.write_for_sampling if checkpoint.snapshot else write_exact)
        if not folder.exists():
            raise InvalidInput("it was deleted meanwhile")
        self._journal.add_checkpoint(name, replace(checkpoint, step=self._journal.record.policy_version))
        if not checkpoint.snapshot:
            log.info("Run %s: saved %s", self._journal.record.id, folder)
        await self._index.trim(self._options.save_total_limit)

    async def save_named(
        self, name: str, metadata: dict[str, Any], periodic: bool = False
    ) -> ArborError | None:
        """Save a checkpoint of the current step. Returns the error if that fails, and otherwise None."""
        record = self._journal.record
        checkpoint = Checkpoint(record.policy_version, time.time(), metadata, periodic)
        return await _error_of(self.save(name, checkpoint, optimizer=record.resumable), name)

    def periodic_is_due(self) -> bool:
        record, every = self._journal.record, self._options.save_steps
        step = record.policy_version
        if record.ending and record.ending.saves_final_checkpoint and not record.has_backlog:
            return False  # The checkpoint `final` is about to save the same weights.
        is_new = step > self._periodic_step and _periodic_name(step) not in record.checkpoints
        return every is not None and step % every == 0 and is_new

    async def save_periodic(self) -> None:
        step = self._journal.record.policy_version
        if error := await self.save_named(_periodic_name(step), {}, periodic=True):
            self._warn_unsaved("a periodic checkpoint", error)
        self._periodic_step = step

    def state_is_due(self, last_step_at: float, parking: bool) -> bool:
        """Whether to save for crash recovery: before giving up devices (`parking`), or soon after a step."""
        record = self._journal.record
        unsaved = record.policy_version > max(self._state_step, record.saved_step or 0)
        # The saved state is replaced only once it is known to be good, so that it can become the fallback.
        is_due = last_step_at >= self._next_state_at and record.fallback_step is None
        return unsaved and (parking or is_due)

    async def save_state(self) -> None:
        started = time.monotonic()
        if error := await _error_of(self._replace_state(), "for recovery"):
            self._warn_unsaved("the state for recovery", error)
        self._state_step = self._journal.record.policy_version
        now = time.monotonic()
        self._next_state_at = now + max(self._save_seconds, _WORK_PER_SAVE * (now - started))

    async def _replace_state(self) -> None:
        await self.write_state(step := self._journal.record.policy_version)
        self._journal.mark_state_saved(step)
        await self.discard_unused_states()

    async def write_state(self, step: int) -> None:
        await self.discard_unused_states()
        await self._write(self._folders.state(self._journal.record.id, step), self._trainer.write_checkpoint)

    async def discard_unused_states(self) -> None:
        await discard(*self._folders.unused_states(self._journal.record))

    async def _write(self, folder: Path, fill: Callable[[Path], Awaitable[None]]) -> None:
        async with self._folders.writing(folder, sync=True) as staging:
            await fill(staging)
            await asyncio.to_thread(make_standalone, staging, self._model)
            set_sampling(staging, self._journal.record.options_to_resume)
            write_manifest(staging, self._journal.record)

    def _warn_unsaved(self, what: str, error: ArborError) -> None:
        log.warning("Run %s: %s", self._journal.record.id, error)
        self._journal.warn(f"{what} could not be saved ({error.code}); the server's log has the cause")


def _periodic_name(step: int) -> str:
    return f"checkpoint-{step}"


async def _error_of(saving: Awaitable[None], name: str) -> ArborError | None:
    """Await a save and return its error, if any. A dead trainer still raises, so that recovery retries."""
    try:
        await saving
    except ProcessFailed:
        raise
    except (ArborError, OSError) as error:
        cause = as_arbor_error(error)
        return type(cause)(f"saving the checkpoint {name} failed: {cause}")
    return None
