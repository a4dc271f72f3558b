"""Sending one sample to a pool's workers: waiting for its fair turn, and retrying if it is lost."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec

from arbor.errors import ArborError, DeadlineExceeded, InvalidInput, ProcessFailed
from arbor.protocol.gathering import gather_or_cancel
from arbor.protocol.tracing import add_past_span, annotate, span
from arbor.sampling.workers.engines import wire
from arbor.sampling.workers.engines.engine import Engine
from arbor.sampling.workers.fair_queue import Caller, FairQueue
from arbor.sampling.workers.generation import Generation
from arbor.sampling.workers.quarantine import CRASHES_OF_A_CULPRIT, Quarantine
from arbor.sampling.workers.service import Service, backoff
from arbor.sampling.workers.worker import Worker

log = logging.getLogger(__name__)

# How often a sample is tried when it fails without a worker dying. Crashes are counted separately.
GENERATE_TRIES = 6
_SAMPLES_PER_WORKER = 1024
# Encodes requests and decodes replies. With one thread, a burst of samples cannot fill the default executor.
_WIRE_THREAD = ThreadPoolExecutor(1, "wire")


class Dispatcher:
    def __init__(
        self,
        engine: Engine,
        size: int,
        workers: list[Worker],
        endpoint: Callable[[], Awaitable[Service]],
    ) -> None:
        """`workers` lists the running workers, at most `size`. `endpoint()` awaits a router or a worker."""
        self._engine, self._workers, self._endpoint = engine, workers, endpoint
        self._queue = FairQueue(_SAMPLES_PER_WORKER * size)
        self._quarantine = Quarantine()
        # The latest round of the workers' health checks, which samples that fail together all wait for.
        self._health_checks: asyncio.Task[list[None]] | None = None
        self.sent = 0

    async def generate(
        self, generation: Generation, adapter: str | None, version: str, caller: Caller
    ) -> None:
        crashes = failures = 0
        async with self._queue.turn(caller) as priority:
            while True:
                async with self._quarantine.admitted(crashes):
                    endpoint = await self._endpoint()
                    workers = self._workers.copy()
                    self.sent += 1
                    try:
                        with span("worker.generate", engine=self._engine.name):
                            await self.send(endpoint, generation, adapter, version, priority)
                            _add_to_trace(generation)
                            return
                    except (InvalidInput, DeadlineExceeded):
                        raise
                    except ArborError as raised:
                        error = raised
                        death = await self._death_among(workers)
                if death:
                    crashes += 1
                else:
                    failures += 1
                if crashes == CRASHES_OF_A_CULPRIT:
                    raise ProcessFailed(f"this request crashes the worker each time, even alone: {death}")
                if failures == GENERATE_TRIES or not generation.resumable:
                    raise error
                log.info("Drawing a sample again, because %s", str(error).partition("\n")[0])
                if not death:
                    await backoff(failures)

    async def send(
        self, endpoint: Service, generation: Generation, adapter: str | None, version: str, priority: int = 0
    ) -> None:
        """Send one request, without retries, for the rest of a completion that may be partly sampled."""
        # Always pick a seed, since SGLang's deterministic mode gives all unseeded requests the same seed.
        seed = generation.decoding.sampling_seed
        seed = random.getrandbits(31) if seed is None else seed
        sent_seed = None if self._engine.why_seeds_are_ignored else seed
        in_wire_thread = partial(asyncio.get_running_loop().run_in_executor, _WIRE_THREAD)
        body = await in_wire_thread(
            lambda: msgspec.json.encode(wire.request(generation, adapter, sent_seed, priority))
        )
        receive = partial(wire.receive, generation, weight_version=version)
        if generation.on_progress:
            await endpoint.request("POST", "generate", body, on_event=receive)
        else:
            await in_wire_thread(receive, await endpoint.request("POST", "generate", body))
        if not generation.finish_reason:
            raise ProcessFailed("the worker's stream broke off")

    async def _death_among(self, workers: list[Worker]) -> ArborError | None:
        """The exit error of any of these workers that died. Checks health first, as exits are seen late."""
        if not self._health_checks or self._health_checks.done():
            self._health_checks = asyncio.create_task(
                gather_or_cancel([each.answers_or_ends() for each in self._workers])
            )
        await asyncio.shield(self._health_checks)
        return next((each.process.failure.result() for each in workers if each.process.failure.done()), None)


def _add_to_trace(generation: Generation) -> None:
    annotate(
        prompt_tokens=len(generation.prompt),
        completion_tokens=len(generation.tokens),
        cached_tokens=generation.cached_tokens,
    )
    for phase, (began, ended) in generation.phases.items():
        add_past_span(f"worker.{phase}", began, ended)
