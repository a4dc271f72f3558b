"""Kills the server, trainer, workers and router at random moments of a run, then counts what was lost.

python -m scripts.chaos [KILLS] [SEED]
"""

import asyncio
import contextlib
import os
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch

import arbor
from arbor.algorithms.grpo import train_step
from arbor.algorithms.rollouts import Group
from arbor.algorithms.updates import TrainablePolicy
from arbor.config.run import RunOptions
from arbor.config.server import Limits
from arbor.protocol.messages import Create, Lora, Operation, Result, TrainingSequence
from arbor.runs.kinds import decode_record
from arbor.store.database import Database
from arbor.trainer.operations import Rank
from arbor.trainer.policies import Base
from tests import tiny
from tests.servers import Server, eventually, is_gone, weights_in

OPTIONS = {
    "lora_config": {"r": 4, "lora_alpha": 8},
    "learning_rate": 1e-3,
    "beta": 0.01,
    "groups_per_step": 3,
}
CONFIG = {"inference": {"workers": 2}, "training": {"save_seconds": 5}, "limits": {"stored_groups": 10**6}}
VICTIMS = ["server", "trainer", "worker", "router"]
CLIENTS = 2
HANG_SECONDS = 300


@dataclass
class Report:
    kills: Counter[str] = field(default_factory=Counter)
    accepted: int = 0
    steps: int = 0
    lost: int = 0
    doubled: int = 0
    hangs: int = 0
    orphans: int = 0
    # From those of a trainer that is given each stored group once, and is never killed.
    weight_difference: float = 0

    def faults(self) -> list[str]:
        return [
            name for name in ("lost", "doubled", "hangs", "orphans", "weight_difference") if vars(self)[name]
        ]


def unleash(folder: Path, kills: int, seed: int) -> Report:
    report, chance, done = Report(), random.Random(seed), threading.Event()
    model = tiny.make_model(folder / "model")
    seen: set[psutil.Process] = set()
    with Server(folder, CONFIG) as server, ThreadPoolExecutor(CLIENTS) as threads:
        run = server.client.start_run(str(model), **OPTIONS)
        clients = [threads.submit(keep_posting, run, first, done) for first in range(CLIENTS)]
        try:
            order = [name for _ in range(kills) for name in chance.sample(VICTIMS, len(VICTIMS))]
            recovered = True
            for name in order[:kills]:
                # Some kills land in the recovery from the last. A third in a row would rightly end the run.
                recovered = not recovered or chance.random() < 0.7
                if recovered and not makes_progress(run, clients):
                    report.hangs += 1
                    return report
                time.sleep(chance.uniform(0, 3 if recovered else 15))
                seen |= set(server.process.children(recursive=True))
                report.orphans += kill(server, name, chance)
                report.kills[name] += 1
                print(f"Kill {report.kills.total()}: the {name}", flush=True)
            report.hangs += not makes_progress(run, clients)
        finally:
            done.set()
            if report.hangs:
                run.cancel()
        acknowledged = Counter(tag for client in clients for tag in client.result(HANG_SECONDS))
        state = run.terminate()
        seen |= set(server.process.children(recursive=True))
    report.orphans += sum(not is_gone(process) for process in seen)

    database = Database(server.storage / "arbor.db", Limits(), decode_record)
    steps = [database.groups.of_step(run.job_id, step) for step in range(1, state.step + 1)]
    stored = Counter(group.rollouts[0].reward for groups in steps for group in groups)
    report.accepted, report.steps = acknowledged.total(), state.step
    report.lost = (acknowledged - stored).total() + max(0, stored.total() - state.groups["trained"])
    report.doubled = (stored - acknowledged).total() + max(0, state.groups["trained"] - stored.total())
    final, expected = weights_in(state.checkpoints["final"]), asyncio.run(train_unbroken(model, steps))
    report.weight_difference = max(float((final[name] - expected[name]).abs().max()) for name in expected)
    return report


def keep_posting(run: arbor.Run, first: int, done: threading.Event) -> list[float]:
    """Each group is known by its first reward. Any error that reaches a client is a fault."""
    tags: list[float] = []
    while not done.is_set():
        tag = (first + CLIENTS * len(tags)) / 2**20
        run.step(run.sample("hello", n=4, max_tokens=8), [tag, 1, 2, 3])
        tags.append(tag)
    return tags


def makes_progress(run: arbor.Run, clients: list[Future[list[float]]]) -> bool:
    def advanced() -> bool:
        for client in clients:
            if client.done():
                raise RuntimeError("a client failed") from client.exception()
        return run.status().policy_version >= goal

    goal = run.status().step + 2
    try:
        return bool(eventually(advanced, HANG_SECONDS))
    except AssertionError:
        return False


def kill(server: Server, name: str, chance: random.Random) -> int:
    """Returns how many processes were left behind."""
    if name == "server":
        orphans = server.kill()
        server.start()
        return len(orphans)
    find = {
        "trainer": lambda: server.children("arbor.trainer"),
        "worker": server.workers,
        "router": server.routers,
    }
    with contextlib.suppress(psutil.NoSuchProcess):
        chance.choice(list(eventually(find[name], HANG_SECONDS))).kill()
    return 0


async def train_unbroken(model: Path, steps: list[list[Group]]) -> dict[str, torch.Tensor]:
    options = RunOptions.parse(OPTIONS)
    rank = Rank(Base(str(model), model, torch.float32, torch.device("cpu")))
    lora = Lora(options.lora_config.r, options.lora_config.lora_alpha)
    rank.perform(Create("unbroken", lora, options.seed, options.micro_batch_tokens), [])

    async def perform(operation: Operation, batch: list[TrainingSequence] | None) -> Result:
        return rank.perform(operation, batch or [])

    for step, groups in enumerate(steps, start=1):
        await train_step(TrainablePolicy("unbroken", perform), groups, step, options, ranks=1)
    return {name: parameter.detach() for name, parameter in rank.policies["unbroken"].parameters.items()}


if __name__ == "__main__":
    # Sums round the same way only on the same number of threads.
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    torch.set_num_threads(1)
    kills, seed = map(int, [*sys.argv[1:], *["50", "0"][len(sys.argv) - 1 :]])
    with tempfile.TemporaryDirectory() as scratch:
        print(result := unleash(Path(scratch), kills, seed))
    sys.exit(bool(result.faults()))
