"""How busy separate devices stay while a few rollouts take far longer than the rest.

One core each stands for the worker's and the trainer's device. The model is so small that a decoding step
takes about as long for one reply as for many, as on a GPU.
"""

import io
import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import arbor
from scripts.bench.releases import Release
from tests import tiny
from tests.servers import Server, ok

_STEPS, _WARM_UP_STEPS = 16, 3
# One rollout in this many is slow. A step has 32.
_SLOW_ONE_IN = 45
# The rollouts at whose start the worker's CPU time is read.
_READ_AT = 32 * _WARM_UP_STEPS + 1, 32 * (_STEPS - 1) + 1


@dataclass(frozen=True)
class Rollouts:
    turns: int
    tokens: int
    slow_tokens: int
    tool_seconds: float = 0
    slow_tool_seconds: float = 0


# The second of each pair has the same mean as the first.
PAIRS = {
    "replies": (Rollouts(1, 48, 48), Rollouts(1, 32, 752)),
    "tools": (Rollouts(3, 16, 16, 0.06, 0.06), Rollouts(3, 16, 16, 0.02, 1.82)),
}


@dataclass(frozen=True)
class Pace:
    step_seconds: float
    # The share of the time in which the trainer has a step to compute, and in which the worker computes.
    trainer_busy: float
    worker_busy: float
    sample_age: float


@contextmanager
def server_with_two_devices(release: Release, folder: Path) -> Iterator[tuple[Server, str]]:
    shape = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 6}
    model = tiny.make_model(folder / "model", **shape, max_position_embeddings=2048)
    with Server(folder, wrapper=[*release.wrapper, "OMP_NUM_THREADS=1"]) as server:
        yield server, str(model)


def _seconds_of_computing(server: Server) -> float:
    """The CPU time of the workers' main threads. Their other threads only serve HTTP."""
    threads = (
        thread for worker in server.workers() for thread in worker.threads() if thread.id == worker.pid
    )
    return sum(thread.user_time + thread.system_time for thread in threads)


def pace(server: Server, model: str, rollouts: Rollouts, lora: bool) -> Pace:
    numbers, readings = itertools.count(1), list[tuple[float, float]]()

    def rollout(task: Any, episode: Any) -> float:
        is_slow = (number := next(numbers)) % _SLOW_ONE_IN == 0
        if number in _READ_AT:
            readings.append((time.monotonic(), _seconds_of_computing(server)))
        for turn in range(rollouts.turns):
            tokens = rollouts.slow_tokens if is_slow else rollouts.tokens
            episode.sample(f"{task} {turn}", max_tokens=tokens, ignore_eos=True)
            time.sleep(rollouts.slow_tool_seconds if is_slow else rollouts.tool_seconds)
        return number % 2

    options = {"lora": lora, "max_staleness": 1, "groups_per_step": 4, "learning_rate": 1e-6}
    with redirect_stderr(io.StringIO()):
        result = arbor.train(model, list(range(64)), rollout, steps=_STEPS, client=server.client, **options)
    steps = [each["metrics"] for each in ok(server.http.get(f"runs/{result.job_id}/steps"))["data"]]
    steps = steps[_WARM_UP_STEPS:]
    total, training, age = (
        sum(each[name] for each in steps) for name in ("step_seconds", "train_seconds", "sample_age")
    )
    (began, cpu_before), (ended, cpu_after) = readings
    return Pace(
        total / len(steps), training / total, (cpu_after - cpu_before) / (ended - began), age / len(steps)
    )
