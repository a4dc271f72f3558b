"""Sending one sample to a pool's workers: waiting for its fair turn, and retrying if it is lost."""

import logging
import random
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import msgspec

from arbor.errors import ArborError, DeadlineExceeded, InvalidInput, ProcessFailed
from arbor.protocol.gathering import in_thread_unless
from arbor.protocol.tracing import add_past_span, annotate, span
from arbor.sampling.workers.engines import wire
from arbor.sampling.workers.engines.engine import Engine
from arbor.sampling.workers.fair_queue import Caller, FairQueue
from arbor.sampling.workers.generation import Generation, Versions
from arbor.sampling.workers.quarantine import CRASHES_OF_A_CULPRIT, Quarantine
from arbor.sampling.workers.router import Router
from arbor.sampling.workers.service import backoff
from arbor.sampling.workers.worker import Worker

log = logging.getLogger(__name__)

# How often a sample is tried when it fails without a worker dying. Crashes are counted separately.
GENERATE_TRIES = 6
_SAMPLES_PER_WORKER = 1024
# A longer prompt is encoded off the event loop, and a larger reply decoded.
_BRIEF_PROMPT_TOKENS, _BRIEF_BYTES = 2**14, 2**16


class Dispatcher:
    def __init__(self, engine: Engine, size: int, workers: Callable[[], Awaitable[list[Worker]]]) -> None:
        """`workers()` awaits the running workers: at least one, and at most `size`."""
        self._engine, self._workers = engine, workers
        self._queue = FairQueue(_SAMPLES_PER_WORKER * size)
        self._router = Router() if size > 1 else None
        self._quarantine = Quarantine()
        self.sent = 0

    async def generate(
        self, generation: Generation, adapter: str | None, versions: Versions, caller: Caller
    ) -> None:
        crashes, failures, failed = 0, 0, None
        async with self._queue.turn(caller) as priority:
            while True:
                async with self._quarantine.admitted(crashes):
                    workers = await self._workers()
                    workers = [each for each in workers if each is not failed] or workers
                    self.sent += 1
                    try:
                        with (
                            self._route(generation, adapter or versions.latest, workers) as worker,
                            span("worker.generate", engine=self._engine.name) as traced,
                        ):
                            await self.send(worker, generation, adapter, versions, priority)
                            if traced.is_recording():
                                _add_to_trace(generation)
                            return
                    except (InvalidInput, DeadlineExceeded):
                        raise
                    except ArborError as raised:
                        error, failed = raised, worker
                        death = await worker.cause_of_death()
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

    def _route(
        self, generation: Generation, weights: str, workers: list[Worker]
    ) -> AbstractContextManager[Worker]:
        return self._router.route(generation, weights, workers) if self._router else nullcontext(workers[0])

    async def send(
        self,
        worker: Worker,
        generation: Generation,
        adapter: str | None,
        versions: Versions,
        priority: int = 0,
    ) -> None:
        """Send one request, without retries, for the rest of a completion that may be partly sampled."""
        # Always pick a seed, since SGLang's deterministic mode gives all unseeded requests the same seed.
        seed = generation.decoding.sampling_seed
        seed = random.getrandbits(31) if seed is None else seed
        sent_seed = None if self._engine.why_seeds_are_ignored else seed
        body = await in_thread_unless(
            len(generation.prompt) < _BRIEF_PROMPT_TOKENS,
            lambda: msgspec.json.encode(wire.request(generation, adapter, sent_seed, priority)),
        )
        if generation.on_progress:
            await worker.request("POST", "generate", body, partial(wire.receive_events, generation, versions))
        else:
            reply = await worker.request("POST", "generate", body)
            await in_thread_unless(
                len(reply) < _BRIEF_BYTES, partial(wire.receive, generation, versions, reply)
            )
        if not generation.finish_reason:
            raise ProcessFailed("the worker's stream broke off")


def _add_to_trace(generation: Generation) -> None:
    annotate(
        prompt_tokens=len(generation.prompt),
        completion_tokens=len(generation.tokens),
        cached_tokens=generation.cached_tokens,
    )
    for phase, (began, ended) in generation.phases.items():
        add_past_span(f"worker.{phase}", began, ended)
