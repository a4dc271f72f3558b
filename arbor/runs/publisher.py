"""Getting a run's weights from its trainer to its workers, version by version."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from arbor.algorithms.metrics import Metrics, headline
from arbor.errors import ArborError, InvalidInput, ProcessFailed, StorageFull, WorkersFailed, as_arbor_error
from arbor.processes.process import without_log
from arbor.protocol.tracing import span
from arbor.runs.journal import Journal, PublishedStep
from arbor.runs.trainer_lease import TrainerLease
from arbor.sampling.policy import Policy
from arbor.store import shared_memory
from arbor.store.folders import Folders, discard
from arbor.store.shared_memory import MemoryFolder

log = logging.getLogger(__name__)


class Publisher:
    def __init__(
        self, journal: Journal, trainer: TrainerLease, policy: Policy, folders: Folders, memory_bytes: int
    ) -> None:
        """`memory_bytes` is the size of a version that may be kept in memory, or else 0."""
        self._journal, self._trainer, self._policy, self._folders = journal, trainer, policy, folders
        self._memory_bytes = memory_bytes
        # The workers may read one of these two folders again, while the next version overwrites the other.
        self._in_memory: set[MemoryFolder] = set()
        self._served: MemoryFolder | None = None
        # When the last step was published, and when the current step began, on the monotonic clock.
        self.last_step_at = 0.0
        self._step_began = time.monotonic()

    async def publish_current(self) -> None:
        """Have workers serve the run's current weights, written anew as a power cut can damage files."""
        record, workers = self._journal.record, self._policy.pool.spec
        if not (record.started or workers.exclusive or workers.engine.shares_the_trainers_layers):
            await self._try_adapter()
        # A run that begins from a checkpoint has weights of its own at version 0.
        version = 0 if record.saved_step == 0 and not record.started else record.weights_version
        folder = None if version is None else await self._write(version)
        await self._publish(record.policy_version, folder, partial(self._journal.mark_running, version))
        self._step_began = time.monotonic()
        where = f"on {record.model}, at step {record.policy_version}"
        log.info("Run %s is ready %s, to train in %s", record.id, where, self._trainer.planned_batches)

    async def _try_adapter(self) -> None:
        """Have the workers load the untrained adapter, so that any refusal comes before training."""
        folder = self._folders.scratch()
        folder.mkdir()
        try:
            await self._trainer.write_for_sampling(folder)
            await self._policy.try_adapter(folder)
        finally:
            await discard(folder)

    async def publish_step(
        self, metrics: Metrics, has_new_weights: bool, commit: Callable[[PublishedStep], None]
    ) -> None:
        """Serve the next version. `commit` must record it, and is called before any sample comes from it."""
        step, started = self._journal.record.policy_version + 1, time.monotonic()

        def commit_with_times() -> None:
            now = time.monotonic()
            times = {"publish_seconds": now - started, "step_seconds": now - self._step_began}
            commit(PublishedStep(step, has_new_weights, metrics | times))
            self._step_began = self.last_step_at = now

        folder = await self._write(step) if has_new_weights else None
        await self._publish(step, folder, commit_with_times)
        record = self._journal.record
        log.info("Run %s: step %d, %s", record.id, step, headline(record.metrics))

    async def _publish(self, version: int, folder: Path | None, commit: Callable[[], None]) -> None:
        try:
            with span("worker.load_weights", policy_version=version):
                await self._policy.publish(version, folder, commit)
        except InvalidInput as error:
            if self._journal.record.weights_version is None:
                raise
            # The inference workers loaded this run's weights before, so a refusal now is their failure.
            raise WorkersFailed(str(error)) from None
        if folder:
            self._served = next((each for each in self._in_memory if each.version == folder), None)
            if not self._served:
                await self._free(list(self._in_memory))

    async def _write(self, version: int, may_be_in_memory: bool = True) -> Path:
        folder = self._folders.version(self._journal.record.id, version)
        async with self._folders.writing(folder, sync=False) as staging:
            if may_be_in_memory and (memory := await self._write_in_memory()):
                memory.link_from(staging, folder)
            else:
                await self._trainer.write_for_sampling(staging)
        return folder

    async def _write_in_memory(self) -> MemoryFolder | None:
        """None if the weights must go to the disk. Other programs can fill shared memory at any moment."""
        if memory := await self._spare_memory() if self._memory_bytes else None:
            self._in_memory.add(memory)
            try:
                await self._trainer.write_for_sampling(memory.weights)
            except (ArborError, OSError) as error:
                # A fault that is not the memory's comes again when the trainer writes to the disk.
                log.warning("Run %s could not publish in memory: %s", self._journal.record.id, error)
                await self._free([memory])
                if isinstance(error, ProcessFailed) and isinstance(as_arbor_error(error), StorageFull):
                    # Sharded ranks exit on any error, and their log would pass for that of a full disk.
                    self._memory_bytes = 0
                    raise ProcessFailed(f"{without_log(error)}, as shared memory was full") from None
                return None
        return memory

    async def _spare_memory(self) -> MemoryFolder | None:
        for spare in self._in_memory - {self._served}:
            # Whoever still reads the earlier version finds its folder gone, and so distrusts what it read.
            await self._folders.remove(filter(None, [spare.version]))
            spare.version = None
            if spare.is_whole:
                return spare
            await self._free([spare])
        return MemoryFolder.create(self._folders, self._memory_bytes)

    async def write_last(self) -> None:
        """Before a graceful end, have the trainer write the last version to disk, not to shared memory."""
        if (version := self._version_to_save()) is not None:
            await self._write(version, may_be_in_memory=False)

    async def close(self) -> None:
        """Move the last version to the disk, if it is not there yet."""
        if (version := self._version_to_save()) is not None:
            last = self._folders.version(self._journal.record.id, version)
            if not await asyncio.to_thread(shared_memory.move_to_disk, self._folders, last):
                while self._in_memory:
                    self._in_memory.pop().unlock()
        await self._free(list(self._in_memory))

    async def _free(self, folders: list[MemoryFolder]) -> None:
        for memory in folders:
            self._in_memory.remove(memory)
            await asyncio.to_thread(memory.delete)

    def _version_to_save(self) -> int | None:
        """The last published version, if it must outlive the run and may be only in shared memory."""
        record = self._journal.record
        return record.weights_version if self._in_memory and record.keeps_weights else None
