"""The server's side of a trainer: starting its processes, and sending operations to all its ranks."""

import asyncio
import itertools
import logging
import math
from collections import Counter
from functools import partial
from pathlib import Path

from arbor.config.basics import WITHOUT_THE_HUB
from arbor.config.server import ServerConfig
from arbor.errors import ArborError, DeadlineExceeded, InvalidInput, ProcessFailed
from arbor.processes.devices import Layout
from arbor.processes.sites import python
from arbor.processes.supervisor import Assignment, Supervisor
from arbor.processes.waiting import Changes, Failure, raise_on_failure, wait_unless_failed
from arbor.protocol.encoding import pack
from arbor.protocol.gathering import gather_or_cancel
from arbor.protocol.messages import (
    READY,
    Command,
    Continue,
    Operation,
    Result,
    Status,
    TrainingSequence,
    UseBase,
)
from arbor.protocol.sockets import ENDPOINTS_VARIABLE, ServerEnd
from arbor.protocol.tracing import add_past_span, span
from arbor.sampling.workers.pool import Pool
from arbor.sampling.workers.pool_spec import PoolSpec
from arbor.store.folders import Folders

log = logging.getLogger(__name__)

# A minimal accelerate config. Without it, accelerate would use whatever default the user once saved.
_PLAIN_CONFIG = Path(__file__).with_name("accelerate.yaml")


def _launch_commands(
    spec: PoolSpec, config: ServerConfig, layout: Layout, machines: int, rendezvous: Path
) -> list[list[str]]:
    """The command that starts the trainer's ranks on each of its machines."""
    local_ranks = layout.ranks // machines
    flags = ["--rendezvous", f"file://{rendezvous}", "--timeout", str(math.ceil(config.timeouts.step) + 60)]
    flags += ["--model-name", spec.model.name, "--model-path", str(spec.model.folder.path)]
    flags += ["--dtype", spec.dtype, "--device", layout.device, "--ranks", str(layout.ranks)]
    flags += ["--sharded"] if layout.sharded else []
    command = [*_launcher(local_ranks, config.training.accelerate_config), *flags]
    return [[*command, "--first-rank", str(first)] for first in range(0, layout.ranks, local_ranks)]


def _launcher(local_ranks: int, accelerate_config: Path | None) -> list[str]:
    if local_ranks == 1:
        # A single rank starts directly, since `accelerate launch` would spend seconds importing torch.
        return python("arbor.trainer")
    flags = ["--config_file", str(accelerate_config or _PLAIN_CONFIG), "--num_machines", "1"]
    flags += ["--num_processes", str(local_ranks), "--gpu_ids", "all", "--mixed_precision", "no"]
    # --multi_gpu selects torchrun, even on CPUs. The ranks find each other through a file, since
    # torch's TCP store would listen on every network interface.
    flags += ["--multi_gpu", "--rdzv_backend", "c10d", "--rdzv_conf", "store_type=file"]
    flags += ["--main_process_port", "0"]
    return python("arbor.trainer.launcher", "accelerate.commands.launch", *flags, "--module", "arbor.trainer")


class Trainer:
    def __init__(
        self, spec: PoolSpec, config: ServerConfig, layout: Layout, folders: Folders, supervisor: Supervisor
    ) -> None:
        self.spec = spec
        self.assignment = Assignment(spec.model.name)
        self.users = 0
        self.ranks = layout.ranks
        self._sockets = ServerEnd(self.ranks, supervisor.sites.server)
        self._ids = itertools.count(READY + 1)
        self._answers: dict[int, list[Status]] = {READY: []}
        self._changes = Changes()
        self._timeouts = config.timeouts
        # This lock sends commands to the ranks one at a time, in order. A deadline then covers only its
        # command's own work, and a trainer's death can be blamed on the run whose command was running.
        self._busy = asyncio.Lock()
        self.died_working_for: str | None = None
        self.died_with_a_worker = False
        self._has_base, self._getting_base = False, asyncio.Lock()
        self._listener = asyncio.create_task(self._listen())

        log.info("Starting a trainer for %s", spec.model.name)
        commands = _launch_commands(spec, config, layout, len(supervisor.sites.trainer), folders.scratch())
        environment = {ENDPOINTS_VARIABLE: self._sockets.endpoints, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        environment |= WITHOUT_THE_HUB
        self._processes = [
            supervisor.start(
                "trainer", command, self.assignment, environment, owns=self._sockets.folder, site=site
            )
            for command, site in zip(commands, supervisor.sites.trainer, strict=True)
        ]
        self.failure: Failure = asyncio.get_running_loop().create_future()
        for process in self._processes:
            process.failure.add_done_callback(self._fail_with)

    def _fail_with(self, failure: Failure) -> None:
        """When one machine's trainer process ends, stop the others, since ranks cannot go on alone."""
        if not self.failure.done():
            self.failure.set_result(failure.result())
            for process in self._processes:
                process.terminate()

    async def _listen(self) -> None:
        while True:
            status = await self._sockets.receive()
            # The answer to a cancelled command has no entry in `_answers`, and is dropped.
            self._answers.get(status.command_id, []).append(status)
            self._changes.notify()

    async def _answered(self, command_id: int) -> list[Status]:
        answers = self._answers[command_id]
        await self._changes.until(lambda: len(answers) == self.ranks)
        return answers

    async def ready(self) -> None:
        try:
            await gather_or_cancel(
                each.starting(self._answered(READY), self._timeouts.start) for each in self._processes
            )
        except ProcessFailed:
            await raise_on_failure(self.failure)

    async def get_base_model(self, pool: Pool, run_id: str) -> None:
        """Tell the ranks, once, how to get the frozen weights: by the pool's loans, or from the files."""
        async with self._getting_base:
            if not self._has_base:
                loans = await pool.lend_weights(self)
                await self.perform(UseBase(run_id, self.spec.model.quantization, loans))
                self._has_base = True

    async def lose_weights(self) -> None:
        self.died_with_a_worker = not self.failure.done()
        await self.kill("the worker whose weights it shared has ended" if self.users else None)

    def send(self, operation: Operation) -> None:
        """Send an operation to the ranks without waiting for their answers."""
        self._sockets.send(Command(next(self._ids), operation), None)

    async def perform(self, operation: Operation, batch: list[TrainingSequence] | None = None) -> Result:
        """Have all ranks perform an operation, in time slices shared with other runs. Merges the results."""
        with span(f"trainer.{type(operation).__name__}", run=operation.policy):
            packed = None if batch is None else await asyncio.to_thread(pack, batch)
            results = await self._run_time_slice(operation, packed)
            while any(result.unfinished for result in results[-self.ranks :]):
                results += await self._run_time_slice(Continue(operation.policy), None)
        joined = Result()
        sums = Counter[str]()
        for result in results:
            joined.logprobs |= result.logprobs
            joined.warnings += result.warnings
            sums.update(result.sums)
        joined.sums = dict(sums)
        return joined

    async def _run_time_slice(self, operation: Operation, batch: bytes | None) -> list[Result]:
        async with self._busy:
            answers = await self._ask(Command(next(self._ids), operation), batch)
        for answer in answers:
            add_past_span("trainer.rank", answer.began, answer.ended, rank=answer.rank)
        for failure in filter(None, (answer.failure for answer in answers)):
            if failure.callers_fault:
                raise InvalidInput(failure.message)
            logs = ", ".join(str(process.log) for process in self._processes)
            raise ArborError(f"the trainer failed: {failure.message} (see {logs})")
        return [answer.result for answer in answers]

    async def _ask(self, command: Command, batch: bytes | None) -> list[Status]:
        if self.failure.done():
            await raise_on_failure(self.failure)
        self._answers[command.id] = []
        try:
            self._sockets.send(command, batch)
            return await wait_unless_failed(
                self.failure, self._answered(command.id), self._timeouts.step, "its work"
            )
        except DeadlineExceeded as error:
            await self.kill(f"{error} (timeouts.step)")
            await raise_on_failure(self.failure)
        finally:
            del self._answers[command.id]
            if self.failure.done():
                self.died_working_for = command.operation.policy

    async def kill(self, why: str | None) -> None:
        """Stop the trainer with a reason. The runs that use it recover as they would from a crash."""
        await gather_or_cancel(process.stop(why) for process in self._processes)

    async def stop(self) -> None:
        try:
            await gather_or_cancel(process.stop() for process in self._processes)
        finally:
            self._listener.cancel()
            self._sockets.close()


class Trainers:
    """The server's trainers. LoRA runs on one model share a trainer, and a full-weights run has its own."""

    def __init__(
        self, config: ServerConfig, layout: Layout, folders: Folders, supervisor: Supervisor
    ) -> None:
        self._start = partial(Trainer, config=config, layout=layout, folders=folders, supervisor=supervisor)
        self._trainers: list[Trainer] = []

    def acquire(self, spec: PoolSpec, run_id: str, owner: str | None) -> Trainer:
        alive = (trainer for trainer in self._trainers if not trainer.failure.done())
        trainer = next((trainer for trainer in alive if trainer.spec.shares_model_with(spec)), None)
        if trainer is None:
            trainer = self._start(spec)
            self._trainers.append(trainer)
        trainer.users += 1
        trainer.assignment.add_run(run_id, owner)
        return trainer

    async def release(self, trainer: Trainer) -> None:
        trainer.users -= 1
        if not trainer.users:
            self._trainers.remove(trainer)
            await trainer.stop()
