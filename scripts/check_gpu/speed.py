"""One of the benchmark's races."""

import importlib.util
from contextlib import closing

from scripts.bench import machine
from scripts.bench.__main__ import Bench
from scripts.bench.arbor_side import ArborSide
from scripts.bench.figures import report_split
from scripts.bench.workloads import DSPY
from scripts.check_gpu.card import Card


def speed(card: Card) -> None:
    """the benchmark's DSPy shape against TRL, on a random model: of 1.5B parameters, or tiny on a CPU"""
    model = machine.random_model(card.scratch / "model", **machine.LARGE if card.is_gpu else {})
    if all(map(importlib.util.find_spec, ("datasets", "pyarrow", "pandas"))):
        return Bench(model, card.device, card.dtype, rounds=2, scratch=card.scratch).dspy()
    print("  TRL is left out, since it needs datasets, pyarrow and pandas")
    with closing(ArborSide(DSPY.on(model, card.device, card.dtype))) as arbor:
        return report_split("Arbor", [arbor.step() for _ in range(3)][1:])
