"""How the time of `arbor.evaluate` grows with its tasks. A tiny model leaves mostly Arbor's own work."""

import time
from pathlib import Path
from typing import Any

import arbor
from tests import tiny
from tests.servers import Server

FEW, MANY = 300, 3000


def _length(completions: list[str], **_: Any) -> list[float]:
    return [len(each) for each in completions]


def _agent(task: dict[str, str], episode: arbor.Episode) -> float:
    return len(episode.sample(task["prompt"]).text)


def seconds_for_few_and_many(folder: Path, rounds: int) -> dict[str, list[tuple[float, float]]]:
    model = tiny.make_model(folder / "model")
    ways: dict[str, dict[str, Any]] = {"A reward": {"reward": _length}, "An agent": {"rollout": _agent}}
    with Server(folder / "server") as server:

        def seconds(tasks: int, scoring: dict[str, Any]) -> float:
            rows, began = [{"prompt": f"question {number}"} for number in range(tasks)], time.perf_counter()
            arbor.evaluate(model, rows, max_completion_length=8, client=server.client, **scoring)
            return time.perf_counter() - began

        seconds(FEW, ways["A reward"])  # This starts the worker.
        return {
            name: [(seconds(FEW, scoring), seconds(MANY, scoring)) for _ in range(rounds)]
            for name, scoring in ways.items()
        }
