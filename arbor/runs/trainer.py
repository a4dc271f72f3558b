"""The server's side of a trainer: its processes, and calls to all its ranks."""

import asyncio
import itertools
import logging
from collections import Counter
from pathlib import Path

from arbor.config.server import DType
from arbor.errors import ArborError, InvalidInput
from arbor.processes.devices import Layout
from arbor.processes.process import Process, python
from arbor.processes.waiting import Changes, unless
from arbor.protocol.messages import READY, Command, Item, Operation, Result, Status
from arbor.protocol.sockets import ServerEnd
from arbor.sampling.models import Model

log = logging.getLogger(__name__)

START_SECONDS = 1800
OPERATION_SECONDS = 4 * 3600


class Trainer:
    def __init__(self, model: Model, dtype: DType, exclusive: bool, layout: Layout, logs: Path) -> None:
        self.model, self.dtype, self.exclusive = model, dtype, exclusive
        self.users = 0
        self.ranks = layout.ranks
        self._sockets = ServerEnd(self.ranks)
        self._ids = itertools.count(READY + 1)
        self._answers: dict[int, list[Status]] = {READY: []}
        self._changes = Changes()
        self._listener = asyncio.create_task(self._listen())

        log.info("Starting a trainer for %s", model.name)
        launch = ["--num_processes", str(self.ranks), "--num_machines", "1", "--mixed_precision", "no"]
        launch += ["--dynamo_backend", "no", *(["--cpu"] if layout.device == "cpu" else [])]
        arguments = ["--address", self._sockets.address, "--model-name", model.name]
        arguments += ["--model-path", str(model.folder.path), "--dtype", dtype, "--device", layout.device]
        command = python("accelerate.commands.launch", *launch, "--module", "arbor.trainer", *arguments)
        self._process = Process("trainer", command, logs, layout.environment(layout.training_gpus))
        self.failure = self._process.failure

    async def _listen(self) -> None:
        while True:
            status = await self._sockets.receive()
            # Nobody waits for the answer to a cancelled call.
            self._answers.get(status.command_id, []).append(status)
            self._changes.notify()

    async def _answered(self, command_id: int, seconds: float, what: str) -> list[Status]:
        answers = self._answers[command_id]
        await unless(self.failure, self._changes.until(lambda: len(answers) == self.ranks), seconds, what)
        return answers

    async def call(self, operation: Operation, batch: list[Item] | None = None) -> Result:
        """Have every rank perform the operation, after all earlier ones, and join their results."""
        await self._answered(READY, START_SECONDS, "starting the trainer")
        command = Command(next(self._ids), operation)
        self._answers[command.id] = []
        try:
            self._sockets.send(command, batch)
            answers = await self._answered(command.id, OPERATION_SECONDS, "the trainer's work")
        finally:
            del self._answers[command.id]

        logprobs: dict[int, list[float]] = {}
        sums: Counter[str] = Counter()
        for answer in answers:
            if answer.failure and answer.failure.callers_fault:
                raise InvalidInput(answer.failure.message)
            if answer.failure:
                raise ArborError(f"the trainer failed: {answer.failure.message} (see {self._process.log})")
            logprobs |= answer.result.logprobs
            sums.update(answer.result.sums)
        return Result(logprobs, dict(sums))

    async def stop(self) -> None:
        await self._process.stop()
        self._listener.cancel()
        self._sockets.close()


class Trainers:
    """LoRA policies of one model share a trainer. A full-weights policy has its own."""

    def __init__(self, layout: Layout, logs: Path) -> None:
        self._layout, self._logs = layout, logs
        self._trainers: list[Trainer] = []

    def acquire(self, model: Model, dtype: DType, exclusive: bool) -> Trainer:
        for trainer in [] if exclusive else self._trainers:
            if (trainer.model, trainer.dtype, trainer.exclusive, trainer.failure.done()) == (
                model,
                dtype,
                False,
                False,
            ):
                break
        else:
            trainer = Trainer(model, dtype, exclusive, self._layout, self._logs)
            self._trainers.append(trainer)
        trainer.users += 1
        return trainer

    async def release(self, trainer: Trainer) -> None:
        trainer.users -= 1
        if not trainer.users:
            self._trainers.remove(trainer)
            await trainer.stop()
