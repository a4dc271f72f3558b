"""What happens when a trainer dies or fails: the run loads its saved state, and replays the work after it.

Starting, waking and resuming a checkpoint take the same path, so recovery is exercised by every run.
"""

import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

from arbor.errors import ArborError, ProcessFailed, as_arbor_error
from arbor.processes.process import without_log
from arbor.protocol.tracing import span
from arbor.runs.journal import Journal
from arbor.runs.trainer_lease import TrainerLease
from arbor.store.folders import Folders
from arbor.store.records import Checkpoint

log = logging.getLogger(__name__)

TRIES = 3

Task = Callable[[], Awaitable[None]]


class Recovery:
    def __init__(self, journal: Journal, trainer: TrainerLease, folders: Folders, replay: Task) -> None:
        """`replay` repeats the run's work since its saved state, once the trainer has loaded that state."""
        self._journal, self._trainer, self._folders, self._replay = journal, trainer, folders, replay
        # Whether the trainer's weights and optimizer reflect all the work that the run has recorded as done.
        self._caught_up = False

    async def catch_up(self) -> None:
        await self._trainer.replace_if_dead()
        await self.retry(self._replay_if_needed)

    async def retry(self, task: Task, resets_trainer: bool = False) -> None:
        """Do a task. If the trainer fails, restore the run on a working trainer and repeat the task.

        A task that `resets_trainer` loads weights of its own, so the run is restored after it, not before.
        """
        failures = 0.0
        while True:
            try:
                if resets_trainer:
                    self._caught_up = False
                else:
                    await self._replay_if_needed()
                return await task()
            except (ArborError, OSError) as raised:
                error = as_arbor_error(raised)
                self._caught_up = False
                failures += self._trainer.blame
                if error.status != 500 or error.parks_run or failures >= self._tries():
                    raise error from None
            log.warning(
                "Run %s goes back to its last saved state, because %s", self._journal.record.id, error
            )
            how = without_log(error) if isinstance(error, ProcessFailed) else "the trainer failed"
            self._journal.warn(f"{how}; the run went back to its saved state, for a replay of the work since")
            if failures >= TRIES - 1:
                # Use less memory on the last try, in case the trainer was OOM-killed, which it cannot report.
                self._trainer.use_less_memory()
            await self._trainer.replace_if_dead()

    def _tries(self) -> int:
        """How often a task is tried: only once while a client waits for the run to start, to fail fast."""
        record = self._journal.record
        return TRIES if record.started or record.queues_to_start else 1

    async def _replay_if_needed(self) -> None:
        if not self._caught_up:
            saved = self._folders.saved_state(self._journal.record)
            with span("replay", run=self._journal.record.id):
                await self._trainer.reset(saved, like=saved)
                await self._replay()
            self._caught_up = True


def keep_saved_state(journal: Journal, folders: Folders) -> None:
    """Turn an ended run's last saved state into a checkpoint, from which a new run can continue."""
    record = journal.record
    step = record.saved_step
    name = f"saved-{step}"
    if step and name not in record.checkpoints:
        journal.set_checkpoints(record.checkpoints | {name: Checkpoint(step, time.time())})
        with suppress(OSError):
            folders.checkpoint(record.id, name).parent.mkdir(exist_ok=True)
            folders.state(record.id, step).rename(folders.checkpoint(record.id, name))
