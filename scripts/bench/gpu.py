"""The parts of the benchmark that are meant for a GPU. Their models are random, so they need no network."""

import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from arbor.config.basics import GIB
from arbor.config.server import InferenceConfig
from arbor.modeling.model import DTYPES
from arbor.processes.devices import Layout
from arbor.sampling.workers.engines import engines_for
from scripts import published
from scripts.bench import decoding, training
from scripts.bench.arbor_side import ArborSide
from scripts.bench.drawn_models import DrawnModel, free_memory
from scripts.bench.figures import report_split, spread
from scripts.bench.trl_side import TrlSide
from scripts.bench.workloads import DSPY, LONG
from tests import tiny

SMALL, LARGE = DrawnModel("Qwen3-1.7B"), DrawnModel("Qwen3-8B")
MIXTURE, HYBRID = DrawnModel("Qwen3-30B-A3B", layers=12), DrawnModel("Qwen3.5-0.8B")
_GIB_TO_COMPILE = 8
_MOST_ROUNDS = 3


@dataclass(frozen=True)
class Case:
    title: str
    model: DrawnModel
    report: partial[Iterator[str]]


@dataclass
class GpuBench:
    layout: Layout
    inference: InferenceConfig
    rounds: int
    scratch: Path

    def decoding(self) -> None:
        """the built-in worker with an adapter, after 1,000 tokens of which groups of 8 share 200"""
        self._report("decoding")

    def training(self) -> None:
        """forward and backward, with a rank-16 adapter unless it says otherwise"""
        self._report("training")

    def steps(self) -> None:
        """whole steps of the DSPy and the long shape on Qwen3-1.7B, against TRL and with each engine"""
        device, dtype, folder = self.layout.device, self.layout.dtype, self.scratch / "model"
        model = (
            published.write_random_model(SMALL.name, folder, device)
            if device == "cuda"
            else tiny.make_model(folder)
        )
        rounds, shapes = min(self.rounds, _MOST_ROUNDS), {"The DSPy shape": DSPY, "The long shape": LONG}
        workloads = [shape.on(str(model), device, dtype) for shape in shapes.values()]
        workload = replace(
            workloads[0], steps=[step for each in workloads for step in each.steps[: 1 + rounds]]
        )

        sides = {"TRL": TrlSide} if all(map(find_spec, ("datasets", "pyarrow", "pandas"))) else {}
        if not sides:
            print("  TRL is left out, since it needs datasets, pyarrow and pandas")
        for engine in engines_for(self.inference, self.layout):
            settings = (
                self.inference.model_dump(include={"command", "args"}) if engine.name != "builtin" else {}
            )
            sides[f"Arbor on {engine.name}"] = partial(
                ArborSide, inference=settings | {"engine": engine.name}
            )
        # One after another, since each plans for the whole GPU.
        times = {}
        for name, kind in sides.items():
            with closing(kind(workload)) as side:
                times[name] = [[side.step() for _ in range(1 + rounds)][1:] for _ in shapes]
        for number, shape in enumerate(shapes):
            print(f"  {shape}")
            for name, steps in times.items():
                report_split(f"  {name}", steps[number])
                if name != "TRL" and "TRL" in times:
                    pairs = zip(times["TRL"][number], steps[number], strict=True)
                    ratios = (theirs["step"] / ours["step"] for theirs, ours in pairs)
                    print(f"      {spread(ratios)} times as fast")

    def compile_all_at_once(self, parts: list[str]) -> None:
        """Fills the cache of compiled code from shallow models, side by side, to save minutes."""
        cases = [
            replace(case, model=case.model.shallow())
            for part in parts
            for case in self._cases().get(part, [])
        ]
        if self.layout.device == "cuda" and cases:
            at_once = min(self.layout.worker_memory // (_GIB_TO_COMPILE * GIB), os.cpu_count() // 2)
            context = multiprocessing.get_context("spawn")
            with ProcessPoolExecutor(max(1, int(at_once)), context, max_tasks_per_child=1) as processes:
                # Whatever fails here fails again, in plain view, when it is measured.
                wait([processes.submit(self._compile, case) for case in cases])

    def _cases(self) -> dict[str, list[Case]]:
        def trained(model: DrawnModel, lora: bool, *batches: training.Batch) -> Case:
            report = partial(training.report, hardware=self.layout.hardware, lora=lora, batches=list(batches))
            return Case(f"{model}{'' if lora else ', full weights'}", model, report)

        sizes = {SMALL: (32, 128), LARGE: (32, 128), MIXTURE: (32,), HYBRID: (32,)}
        return {
            "decoding": [Case(str(m), m, partial(decoding.report, sizes=each)) for m, each in sizes.items()],
            "training": [
                trained(LARGE, True, training.LONG, training.SHARED, training.AGENT),
                *(trained(model, True, training.LONG) for model in (SMALL, MIXTURE, HYBRID)),
                trained(SMALL, False, training.LONG),
            ],
        }

    def _compile(self, case: Case) -> None:
        few = {"sizes": (8,)} if case.report.func is decoding.report else {"batches": [training.PROBE]}
        list(case.report(case.model, torch.device(self.layout.device), DTYPES[self.layout.dtype], **few))

    def _report(self, part: str) -> None:
        device = torch.device(self.layout.device)
        for case in self._cases()[part]:
            print(f"  {case.title}", flush=True)
            try:
                for line in case.report(case.model, device, DTYPES[self.layout.dtype]):
                    print(f"    {line}", flush=True)
            except torch.OutOfMemoryError:
                print("    It does not fit")
            free_memory(device)
