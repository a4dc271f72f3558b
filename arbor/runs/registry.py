"""All of a server's runs, live and ended."""

import asyncio
import re
import time
import uuid

from msgspec.structs import replace

from arbor.config.run import RunOptions
from arbor.config.server import DType, ServerConfig
from arbor.errors import ArborError, InvalidInput, NotFound, ProcessFailed
from arbor.processes.devices import Layout
from arbor.processes.memory import plan_memory
from arbor.runs.run import Run, ended
from arbor.runs.trainer import Trainers
from arbor.sampling.engines import PoolSpec
from arbor.sampling.models import Model
from arbor.sampling.policies import Policies
from arbor.store.records import RunRecord
from arbor.store.storage import Storage

_SERVER_STOPPED = "the server stopped while it was running"


class Runs:
    def __init__(self, config: ServerConfig, storage: Storage, policies: Policies, layout: Layout) -> None:
        self._storage, self._policies, self._layout = storage, policies, layout
        self._config = config
        self._trainers = Trainers(layout, config.training.accelerate_config, storage.folders)
        self._live: dict[str, Run] = {}
        for record in storage.database.runs():
            if record.live:
                storage.database.save_run(replace(record, state="failed", error=_SERVER_STOPPED))

    async def start(self, model_name: str, options: RunOptions, dialect: str, warnings: list[str]) -> Run:
        """Returns once the run can sample and train."""
        weights = await self._policies.weights(model_name)
        if weights.adapter or self._storage.database.run(model_name):
            raise InvalidInput(
                f"a run starts from a base model or full-weights checkpoint, which {model_name} is not"
            )
        label = re.sub(r"[^A-Za-z0-9]+", "-", f"grpo-{options.suffix}-")
        record = RunRecord(
            label + uuid.uuid4().hex[:12], weights.model.name, options.model_dump(), time.time(), dialect
        )
        spec = self._plan(weights.model, options)
        # On shared devices, sampling during a step would only slow the step down.
        staleness = (
            int(not self._layout.shares_devices) if options.max_staleness is None else options.max_staleness
        )
        self._policies.open_run(record.id, options, spec, staleness)
        try:
            trainer = self._trainers.acquire(spec)
        except OSError as error:
            self._policies.end_run(record.id, "its run did not start")
            raise ProcessFailed(f"the trainer cannot be started: {error}") from None
        run = self._live[record.id] = Run(record, self._storage, self._policies, self._trainers, trainer)
        run.released.add_done_callback(lambda _: self._live.pop(record.id))
        for warning in warnings + options.warnings():
            run.warn(warning)
        await run.started()
        return run

    def _plan(self, model: Model, options: RunOptions) -> PoolSpec:
        dtypes: dict[bool | None, DType] = {True: "bfloat16", False: "float32", None: self._layout.dtype}
        dtype = dtypes[options.bf16]
        share = plan_memory(model.size, options, dtype, self._layout, self._config.inference.release_cache)
        rank = options.adapter.r if options.adapter else 0
        return PoolSpec(model, dtype, rank, exclusive=not rank, share=share)

    def record(self, job_id: str | None) -> RunRecord:
        """Without an id, that of the newest run that did not fail to start."""
        if job_id is None:
            runs = (run for run in self._storage.database.runs() if run.started or run.live)
            if not (newest := next(runs, None)):
                raise NotFound("there is no run yet; call initialize first")
            job_id = newest.id
        record = self._live[job_id].record if job_id in self._live else self._storage.database.run(job_id)
        if record is None:
            raise NotFound(f"there is no run {job_id!r}")
        return record

    def live(self, job_id: str | None) -> Run:
        record = self.record(job_id)
        if not record.live:
            raise ended(record)
        return self._live[record.id]

    async def close(self) -> None:
        runs = list(self._live.values())
        for run in runs:
            run.end("failed", ArborError(_SERVER_STOPPED))
        await asyncio.gather(*(run.released for run in runs))
