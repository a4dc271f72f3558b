"""What publishing full weights takes. The trainer goes before the worker comes, so that 24 GiB are enough."""

import asyncio
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch

from arbor.protocol.messages import Create, Publish
from arbor.sampling.workers.fair_queue import Caller
from arbor.sampling.workers.generation import Decoding, Generation
from arbor.sampling.workers.pool import Pool
from arbor.store.folders import size_on_disk
from arbor.trainer.operations import Rank
from arbor.trainer.policies import Base
from tests.servers import launcher_and_spec


def _seconds(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def trainers_part(model: str, folders: list[Path], rounds: int) -> list[float]:
    """The seconds to write each version, into the two folders in turn, after both have been used twice."""
    rank = Rank(Base(model, Path(model), torch.float32, torch.device("cpu")))
    rank.perform(Create("policy", None, 0, 1), [])
    turns = itertools.islice(itertools.cycle(folders), 4 + rounds)
    return [_seconds(rank.perform, Publish("policy", str(folder)), []) for folder in turns][4:]


def one_copy(folder: Path) -> float:
    """The seconds to copy as many bytes from one place in main memory to another, both in use already."""
    source, target = torch.ones(2, size_on_disk(folder) // 4)
    return median(_seconds(target.copy_, source) for _ in range(5))


async def workers_part(
    model: str, inference: dict[str, Any], folders: list[Path], scratch: Path, rounds: int
) -> list[float]:
    """For each version, the seconds from its files to a first token."""
    # The plan is an adapter's, since no optimizer has to fit.
    launcher, spec = await launcher_and_spec(scratch, model, inference, lora=True, max_context_length=4096)
    pool, seconds = Pool(spec, launcher, may_start=lambda: asyncio.sleep(0)), []
    try:
        await pool.ready()
        for version, folder in zip(range(2 + rounds), itertools.cycle(folders)):
            started = time.perf_counter()
            await pool.update_weights(folder, str(version))
            await pool.generate(Generation([5], Decoding(1, 1.0)), None, Caller(None, ""))
            seconds.append(time.perf_counter() - started)
            await asyncio.sleep(1)  # The worker frees the old weights meanwhile, as it would during a step.
        return seconds[2:]
    finally:
        await pool.stop()
        await launcher.close()
