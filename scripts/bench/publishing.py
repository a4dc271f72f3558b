"""What publishing full weights takes. The trainer goes before the worker comes, so that 24 GiB are enough."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch

from arbor.protocol.messages import Create, Publish
from arbor.sampling.workers.fair_queue import Caller
from arbor.sampling.workers.generation import Decoding, Generation
from arbor.sampling.workers.pool import Pool
from arbor.store.folders import size_on_disk
from arbor.trainer.operations import Rank
from arbor.trainer.policies import Base
from tests.servers import launcher_and_spec


def _seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def writes(model: str, folder: Path, rounds: int) -> list[float]:
    """In seconds. The last version stays in the folder."""
    rank = Rank(Base(model, Path(model), torch.float32, torch.device("cpu")))
    rank.perform(Create("policy", None, 0, 1), [])
    return [_seconds(lambda: rank.perform(Publish("policy", str(folder)), [])) for _ in range(rounds)]


def one_copy(folder: Path) -> float:
    """The seconds to copy as many bytes from one place in main memory to another, both in use already."""
    source, target = torch.ones(2, size_on_disk(folder) // 4)
    return median(_seconds(lambda: target.copy_(source)) for _ in range(3))


async def stops(model: str, folder: Path, scratch: Path, rounds: int) -> list[tuple[float, float]]:
    """For each reload, its seconds, and those for which one sample after another was held back."""
    # The plan is an adapter's, since no optimizer has to fit.
    launcher, spec = await launcher_and_spec(scratch, model, {}, lora=True)
    pool = Pool(spec, launcher, may_start=lambda: asyncio.sleep(0))

    async def sample() -> float:
        started = time.perf_counter()
        async with pool.gate.passage():
            waited = time.perf_counter() - started
            await pool.generate(Generation([5], Decoding(1, 1.0)), None, Caller(None, ""))
        return waited

    try:
        await pool.ready()
        await pool.update_weights(folder, "0")
        figures = []
        for version in range(1, 1 + rounds):
            started = time.perf_counter()
            reload, waits = asyncio.create_task(pool.update_weights(folder, str(version))), []
            while not reload.done():
                waits.append(await sample())
            await reload
            figures.append((time.perf_counter() - started, sum(waits)))
        return figures
    finally:
        await pool.stop()
        await launcher.close()
