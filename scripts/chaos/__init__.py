"""Kills the server, trainer and workers at random moments, then counts what was lost."""

import contextlib
import random
import threading
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from scripts.chaos.workloads import Episodes, Jobs, Outcome, TinkerSteps, Workload
from tests import tiny
from tests.servers import Server, eventually, is_gone

CONFIG = {"inference": {"workers": 2}, "training": {"save_seconds": 5}, "limits": {"stored_groups": 10**6}}
VICTIMS = ["server", "trainer", "worker"]
HANG_SECONDS = 300


@dataclass
class Report:
    kills: Counter[str] = field(default_factory=Counter)
    hangs: int = 0
    orphans: int = 0
    outcomes: dict[str, Outcome] = field(default_factory=dict)

    def faults(self) -> list[str]:
        return [name for name in ("hangs", "orphans") if vars(self)[name]] + [
            f"{workload}: {name}"
            for workload, outcome in self.outcomes.items()
            for name in ("lost", "doubled", "weight_difference")
            if vars(outcome)[name]
        ]


def unleash(folder: Path, kills: int, seed: int) -> Report:
    report, chance, done = Report(), random.Random(seed), threading.Event()
    model = tiny.make_model(folder / "model")
    seen: set[psutil.Process] = set()
    with Server(folder, CONFIG) as server, ThreadPoolExecutor() as threads:
        workloads = [kind(server, model) for kind in (Episodes, TinkerSteps, Jobs)]
        clients = [threads.submit(client, done) for each in workloads for client in each.clients()]
        try:
            order = [name for _ in range(kills) for name in chance.sample(VICTIMS, len(VICTIMS))]
            recovered = True
            for name in order[:kills]:
                # Some kills land in the recovery from the last. A third in a row would rightly end a run.
                recovered = not recovered or chance.random() < 0.7
                if recovered and not all_advance(workloads, clients):
                    report.hangs += 1
                    return report
                time.sleep(chance.uniform(0, 3 if recovered else 8))
                seen |= set(server.process.children(recursive=True))
                report.orphans += kill(server, name, chance)
                report.kills[name] += 1
                print(f"Kill {report.kills.total()}: the {name}", flush=True)
            report.hangs += not all_advance(workloads, clients)
        finally:
            done.set()
            if report.hangs:
                for state in server.client.list_runs():
                    server.grpo("cancel", job_id=state.job_id)
        for client in clients:
            client.result(HANG_SECONDS)
        report.outcomes = {type(each).__name__: each.outcome() for each in workloads}
        seen |= set(server.process.children(recursive=True))
    report.orphans += sum(not is_gone(process) for process in seen)
    return report


def all_advance(workloads: list[Workload], clients: list[Future[None]]) -> bool:
    """Any error that reaches a client is a fault."""

    def advanced() -> bool:
        for client in clients:
            if client.done():
                raise RuntimeError("a client failed") from client.exception()
        return all(each.progress() >= goal for each, goal in zip(workloads, goals, strict=True))

    goals = [each.progress() + 2 for each in workloads]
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
    find = {"trainer": lambda: server.children("arbor.trainer"), "worker": server.workers}
    with contextlib.suppress(psutil.NoSuchProcess):
        chance.choice(list(eventually(find[name], HANG_SECONDS))).kill()
    return 0
