"""The workers of one model, kept running and holding the same weights."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from arbor.errors import ArborError, DeadlineExceeded, ModelRefused, ProcessFailed, RunEnded, WorkersFailed
from arbor.processes.sites import Site
from arbor.processes.supervisor import Assignment
from arbor.processes.waiting import (
    Activity,
    Changes,
    Failure,
    Gate,
    race,
    raise_on_failure,
    uninterrupted,
    wait_unless_failed,
)
from arbor.protocol.gathering import gather_or_cancel
from arbor.protocol.loans import Loan
from arbor.sampling.models.model import Model
from arbor.sampling.workers.dispatcher import Dispatcher
from arbor.sampling.workers.fair_queue import Caller
from arbor.sampling.workers.generation import Decoding, Generation, Versions
from arbor.sampling.workers.launcher import Launcher
from arbor.sampling.workers.pool_spec import PoolSpec
from arbor.sampling.workers.worker import Borrower, Worker
from arbor.store.weights import check_full_weights

log = logging.getLogger(__name__)

START_TRIES = 3
# A worker that dies after running this long is not counted as a failed start, even if never used.
_PROVEN_SECONDS = 600
# The version name that a worker reports for the base weights that it started with.
_BASE_VERSION = "default"


class Pool:
    """One model's workers. Callers sample inside `passage()`, so that the pool can pause sampling."""

    def __init__(self, spec: PoolSpec, launcher: Launcher, may_start: Callable[[], Awaitable[None]]) -> None:
        """Starts the workers in the background, as soon as awaiting `may_start()` returns."""
        self.spec = spec
        self.assignment = Assignment(spec.model.name)
        self.users = 0
        # By run id, the memory of its adapter and teacher in the trainer, which may share the workers' GPUs.
        self.adapter_bytes: dict[str, float] = {}
        # The most tokens that one sequence can have on every worker. It is 0 until a worker has started.
        self.capacity = 0
        self.failure: Failure = asyncio.get_running_loop().create_future()
        self._gate = Gate()
        self.workers: list[Worker] = []
        # For each of the layout's workers, the latest process that has served as it.
        self._latest: dict[int, Worker] = {}
        self._launcher, self._may_start = launcher, may_start
        self._size = len(launcher.layout.workers)
        self._changes = Changes()
        self._dispatcher = Dispatcher(spec.engine, self._size, self._serving_workers)
        # The adapters that every serving worker holds, by name. A new worker loads them before it serves.
        self._adapters: dict[str, Path] = {}
        self._weights: Path | None = None
        # The names of the full weights that the workers have held, the present ones last.
        self._versions = [_BASE_VERSION]
        self._interruptible = Activity()
        # The workers' warnings for the runs that use this pool. The dict serves as an ordered set.
        self.warnings: dict[str, None] = {}
        # Held to change the workers' weights or to add a worker, so that no worker misses a change.
        self._lock = asyncio.Lock()

        log.info("Starting %d worker(s) for %s", self._size, spec.model.name)
        self._tasks = [
            asyncio.create_task(self._keep_running(number, site))
            for number, site in enumerate(launcher.worker_sites)
        ]
        self._helpers = [Pool(each, launcher, may_start) for each in spec.helpers]
        for helper in self._helpers:
            helper.failure.add_done_callback(lambda failure: self.fail(failure.result()))

    def holding(self, model: Model) -> "Pool":
        """The workers that hold the model's unchanged weights: these, or a helper's beside them."""
        for pool in [*self._helpers, self]:
            if pool.spec.model == model and not pool.spec.exclusive:
                return pool
        raise RunEnded("the helpers have stopped, since their run has ended")

    async def _keep_running(self, number: int, site: Site) -> None:
        """Keep one worker running. The pool fails after a few failed starts in a row."""
        await self._may_start()
        failed_starts = 0
        try:
            while True:
                await self.spec.model.require_unchanged()
                address = await site.free_address()
                async with self._lock:  # Wait if the trainer is borrowing the workers' GPU memory.
                    worker = self._launcher.worker(self.spec, site, self.assignment, address)
                try:
                    await worker.wait_until_ready()
                    sent, ready_at = self._dispatcher.sent, time.monotonic()
                    try:
                        await race(self._serve(number, worker), worker.watch())
                    finally:
                        # A process that got traffic or ran for long started well, whatever killed it later.
                        if self._dispatcher.sent > sent or time.monotonic() > ready_at + _PROVEN_SECONDS:
                            failed_starts = 0
                except ArborError as error:
                    failed_starts += 1
                    if failed_starts == START_TRIES or isinstance(error, ModelRefused):
                        raise
                    log.warning("Starting again, because %s", error)
                finally:
                    await worker.stop()
        except ArborError as error:
            self.fail(error)
        except Exception as error:
            self.fail(ProcessFailed(f"the workers failed: {error}"))

    async def _serve(self, number: int, worker: Worker) -> None:
        """Load the current weights into a new worker, and then give it traffic until its process ends."""
        await self.spec.model.require_unchanged()
        async with self._lock:
            if self._weights:
                await worker.update_weights(self._weights, self._versions[-1])
            for name, folder in self._adapters.items():
                if folder.is_dir():  # Skip an adapter whose checkpoint its user has since deleted.
                    await worker.load_adapter(name, folder)
            if self._dispatcher.sent:  # A worker that replaces a dead worker must prove that it can sample.
                await self._dispatcher.send(
                    worker, Generation([0], Decoding(1, 1.0)), None, Versions(self._versions)
                )
            info = await worker.info()
            self.warnings.update(dict.fromkeys(info.failed_fast_paths))
            self.capacity = min(info.max_req_input_len, self.capacity or self.spec.model.context_length)
            self.workers.append(worker)
            self._latest[number] = worker
        try:
            self._changes.notify()
            await raise_on_failure(worker.process.failure)
        finally:
            self.workers.remove(worker)
            self._changes.notify()

    async def _wait_for_workers(self, least: int) -> None:
        await self._wait_until(lambda: len(self.workers) >= least)

    async def _wait_until(self, condition: Callable[[], object]) -> None:
        # This deadline is only a backstop. Each try to start a worker has a deadline with a better message.
        seconds = (START_TRIES + 1) * self._launcher.timeouts.start + 60
        await wait_unless_failed(
            self.failure, self._changes.until(condition), seconds, "starting the workers"
        )

    async def _serving_workers(self) -> list[Worker]:
        """The workers that take samples. If there are none, this waits for one."""

        def alive() -> list[Worker]:
            return [worker for worker in self.workers if not worker.process.failure.done()]

        while not (workers := alive()):
            await self._wait_until(alive)
        return workers

    async def ready(self) -> None:
        """Wait for all workers of a new pool, or for any one worker of a pool that has already sampled."""
        await self._wait_for_workers(1 if self._dispatcher.sent else self._size)
        for helper in self._helpers:
            await helper.ready()

    async def lend_weights(self, borrower: Borrower) -> list[Loan]:
        """For each of a trainer's ranks, the weights of the worker on its device. Empty if none are lent."""
        numbers = self._launcher.layout.lenders if self.spec.plan.setup.lent_bytes else []

        def are_up() -> bool:
            lenders = (self._latest.get(number) for number in numbers)
            return all(each in self.workers and each and not each.process.ended.done() for each in lenders)

        while True:
            await self._wait_until(are_up)
            lenders, loans = [self._latest[number] for number in numbers], []
            for lender in lenders:
                try:
                    loans.append(await lender.lend_weights())
                except (ProcessFailed, DeadlineExceeded):
                    await lender.process.stop()
            if are_up() and lenders == [self._latest[number] for number in numbers]:
                for lender in lenders:
                    lender.borrowers.add(borrower)
                return loans

    @contextlib.asynccontextmanager
    async def passage(self, may_span_versions: bool = False) -> AsyncIterator[None]:
        """A block in which to sample. Unless it `may_span_versions`, new full weights wait for its end."""
        async with self._gate.passage():
            if not may_span_versions or self.spec.plan.releases_cache:
                yield
                return
        with self._interruptible.using():
            yield

    async def generate(self, generation: Generation, adapter: str | None, caller: Caller) -> None:
        """Sample until the generation is complete, and retry if a worker dies or aborts the sample."""
        await self._dispatcher.generate(generation, adapter, Versions(self._versions), caller)

    async def load_adapter(self, name: str, folder: Path) -> None:
        folder = await self._launcher.adapter_folder(name, folder, self.spec)
        async with self._lock:
            try:
                await self._on_every_worker(lambda worker: worker.load_adapter(name, folder))
            except BaseException:  # Some workers may have loaded the adapter before the failure.
                unloading = (worker.unload_adapter(name) for worker in self.workers)
                await asyncio.gather(*unloading, self._launcher.forget_adapter(name), return_exceptions=True)
                raise
            self._adapters[name] = folder

    async def unload_adapter(self, name: str) -> None:
        async with self._lock:
            del self._adapters[name]
            await self._launcher.forget_adapter(name)
            await self._on_every_worker(lambda worker: worker.unload_adapter(name))

    async def update_weights(self, folder: Path, version: str) -> None:
        """Replace the full weights. Workers cannot hold two sets, so sampling pauses during the reload."""
        await asyncio.to_thread(check_full_weights, folder, self.spec.model.shapes)
        async with self._gate.closed(), self._lock:
            interrupts = not self._interruptible.idle()
            self._versions.append(version)
            try:
                await self._on_every_worker(lambda worker: worker.update_weights(folder, version, interrupts))
            except BaseException as error:
                self.fail(ArborError(f"reloading the weights stopped half way: {error!r}"))
                raise
            self._weights = folder

    @contextlib.asynccontextmanager
    async def lending_memory(self, take_back: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
        """If the memory plan calls for it, pause sampling and lend the KV cache's memory to the trainer.

        `take_back` must return only once the trainer has freed that memory, since SGLang exits if it cannot
        allocate its KV cache again.
        """
        if not self.spec.plan.releases_cache:
            yield
            return
        while True:
            await self._wait_for_workers(self._size)
            async with self._gate.closed(), self._lock:
                if len(self.workers) < self._size:
                    continue  # A worker that is still starting would allocate its KV cache during training.
                try:
                    await self._on_every_worker(Worker.release_cache)
                    yield
                finally:
                    await uninterrupted(take_back())
                    await self._on_every_worker(Worker.resume_cache)
                return

    async def _on_every_worker(self, action: Callable[[Worker], Awaitable[None]]) -> None:
        """Apply `action` to all workers. A worker that does not answer is stopped, and so gets restarted."""

        async def attempt(worker: Worker) -> None:
            try:
                await action(worker)
            except WorkersFailed:
                raise  # The worker answered with an error, so it is alive and needs no restart.
            except (ProcessFailed, DeadlineExceeded):
                await worker.process.stop()

        await gather_or_cancel(map(attempt, self.workers))

    def fail(self, error: ArborError) -> None:
        """Stop the workers. Their runs are suspended, not failed, since they can resume on new workers."""
        if not self.failure.done():
            self.failure.set_result(error if error.parks_run else WorkersFailed(str(error)))
            for task in self._tasks:
                task.cancel()
            for helper in self._helpers:
                helper.fail(error)

    async def stop(self) -> None:
        self.fail(ArborError("the workers were stopped"))
        await asyncio.gather(asyncio.wait(self._tasks), *(helper.stop() for helper in self._helpers))
