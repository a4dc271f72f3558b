"""One training run on the demo's model, as a curve of its held-out score."""

import itertools
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from typing import Any

import httpx

import arbor
from arbor.cli.learning_demo import MODEL, SCORE_TO_REACH


@dataclass(frozen=True)
class Curve:
    # The score after so many rollouts, those of skipped groups included.
    scores: dict[int, float]
    job_id: str = ""
    model: str = ""

    def __str__(self) -> str:
        reached = next((count for count, score in self.scores.items() if score >= SCORE_TO_REACH), None)
        points = ", ".join(f"{count}: {score:.2f}" for count, score in self.scores.items())
        return f"{SCORE_TO_REACH} after {reached or 'more than all'} rollouts ({points})"


@dataclass(frozen=True)
class Bench:
    url: str
    seed: int

    @property
    def client(self) -> arbor.Client:
        return arbor.Client(self.url)

    def steps(self, job_id: str) -> list[dict[str, float]]:
        return [step["metrics"] for step in httpx.get(f"{self.url}runs/{job_id}/steps").json()["data"]]

    def train(self, tasks: list[Any], rollout: Any, **arguments: Any) -> Curve:
        arguments = {"learning_rate": 2e-4, "seed": self.seed} | arguments
        with redirect_stdout(sys.stderr):
            result = arbor.train(MODEL, tasks, rollout, client=self.client, **arguments)
        counts = [0, *itertools.accumulate(int(step["items"]) for step in self.steps(result.job_id))]
        return Curve(
            {counts[version]: score for version, score in result.scores.items()}, result.job_id, result.model
        )
