"""Runs the parts of the benchmark, and prints each figure as a median with its range."""

import argparse
import asyncio
import itertools
import json
import multiprocessing
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import astuple, dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any, TypeVar

from arbor.cli.demo_task import Trip, held_out_trips
from arbor.cli.learning_demo import HELD_OUT, MAX_TOKENS, MODEL, SCORE_TO_REACH
from arbor.config.loading import load_config
from arbor.config.server import ServerConfig
from arbor.processes.devices import detect_hardware, plan_layout
from arbor.store.shared_memory import SHARED_MEMORY
from scripts.bench import (
    adapter_cost,
    agent_shape,
    features,
    machine,
    publishing,
    scheduling,
    server_cost,
    stragglers,
    workloads,
)
from scripts.bench.arbor_side import ArborSide
from scripts.bench.figures import report_split, spread
from scripts.bench.gpu import GpuBench
from scripts.bench.learning import STEPS_PER_EVALUATION
from scripts.bench.releases import THIS, Release, checked_out
from scripts.bench.trl_side import TrlSide
from scripts.bench.workloads import AGENT, DSPY, LEARNING_RATE, LONG, LORA, MEMORY, Shape
from tests import tiny

PARTS = ["dspy", "long", "hybrid", "agent", "demo", "adapter", "publishing", "memory"]
PARTS += [
    "scheduler",
    "server",
    "episodes",
    "stragglers",
    "scaling",
    "sharing",
    "cold",
    "features",
    "dashboard",
]
GPU_PARTS = ["decoding", "training", "steps"]

T = TypeVar("T")


def _apart(function: Callable[..., T], *arguments: object) -> T:
    """Call a function in a process of its own, which takes its memory with it."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
        return apart.submit(function, *arguments).result()


@dataclass
class Bench:
    model: str
    device: str
    dtype: str
    rounds: int
    scratch: Path
    # The settings under `inference` that run SGLang.
    sglang: dict[str, Any]
    # An earlier commit to compare with.
    earlier: Release | None

    def dspy(self) -> None:
        """400 shared and 40 own prompt tokens, 16 to 32 new"""
        self._race(DSPY)

    def long(self) -> None:
        """40 prompt tokens, 20 to 200 new"""
        self._race(LONG)

    def hybrid(self) -> None:
        """the DSPy shape on a random model of 60M parameters, with Qwen3.5's layers"""
        replace(self, model=machine.random_hybrid(self.scratch / "hybrid", self.model)).dspy()

    def agent(self) -> None:
        """one group of five turns: 1,040 prompt tokens, then 16 to 32 new and a result of 24 in each"""
        self._race(AGENT)

    def _race(self, shape: Shape) -> None:
        workload, peak = (
            shape.on(self.model, self.device, self.dtype),
            machine.matmul_peak(self.device, self.dtype),
        )
        with closing(ArborSide(workload)) as arbor, closing(TrlSide(workload)) as trl:
            ours, theirs, handovers = [], [], []
            for _ in range(1 + self.rounds):
                ours.append(step := arbor.step())
                started = time.perf_counter()
                arbor.answer([[{"role": "system", "content": ""}]], max_tokens=1)
                handovers.append(100 * (step["publish"] + time.perf_counter() - started) / step["step"])
                theirs.append(trl.step())
            memory = [machine.held_gib(side.processes()) for side in (arbor, trl)]
        # The first round warms both up.
        ours, theirs, handovers = ours[1:], theirs[1:], handovers[1:]
        report_split("Arbor", ours)
        report_split("TRL", theirs)
        ratios = (their["step"] / our["step"] for our, their in zip(ours, theirs, strict=True))
        print(f"  Arbor is {spread(ratios)} times as fast")
        repeats = arbor.metrics["computed_tokens"] / arbor.metrics["distinct_tokens"]
        print(f"  It computes {repeats:.2f} times the distinct tokens")
        print(f"  Publishing, and one token for a short prompt: {spread(handovers)} % of a step")
        print(f"  Memory after the last step: Arbor {memory[0]:.2f} GiB, TRL {memory[1]:.2f} GiB")
        needed = machine.least_operations(self.model, workload.prompt_tokens, workload.completion_tokens)
        share = needed / median(step["step"] for step in ours) / peak
        print(f"  Arbor reaches {share:.0%} of the machine's matmul peak, which is {peak / 1e9:.0f} GFLOP/s")

    def demo(self) -> None:
        """from the start of the process to a held-out score of 0.8"""
        times = [(self._arbor_learns(seed), self._trl_learns(seed)) for seed in range(self.rounds)]
        for name, seconds in zip(("Arbor", "TRL"), zip(*times, strict=True), strict=True):
            print(f"  {name}: {spread(seconds)} s")
        print(f"  Arbor is {spread(theirs / ours for ours, theirs in times)} times as fast")

    def _arbor_learns(self, seed: int) -> float:
        options = {"lora_config": LORA, "learning_rate": LEARNING_RATE, "steps": workloads.MOST_STEPS}
        options |= {"seed": seed, "storage_path": str(self.scratch / f"learning-{seed}")}
        command = [sys.executable, "-m", "scripts.bench.learning", self.model, json.dumps(options)]
        started = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as child:
            for line in (line for line in child.stdout if line.startswith("Reached")):
                seconds = time.perf_counter() - started
                child.send_signal(signal.SIGINT)
                child.communicate()
                print(f"  Arbor, seed {seed}: {seconds:.1f} s, {line.split()[-1]} steps")
                return seconds
        raise RuntimeError(f"Arbor did not learn: {shlex.join(command)}")

    def _trl_learns(self, seed: int) -> float:
        workload, trips = workloads.demo(self.model, self.device, self.dtype, seed), held_out_trips(HELD_OUT)
        started = time.perf_counter()
        with closing(TrlSide(workload)) as side:
            for step in range(1, len(workload.steps)):
                side.step()
                if step % STEPS_PER_EVALUATION == 0:
                    answers = side.answer([trip.messages for trip in trips], MAX_TOKENS)
                    if fmean(map(Trip.is_exact, trips, answers)) >= SCORE_TO_REACH:
                        seconds = time.perf_counter() - started
                        print(f"  TRL, seed {seed}: {seconds:.1f} s, {step} steps")
                        return seconds
        raise RuntimeError("TRL did not learn")

    def adapter(self) -> None:
        """what a rank-8 adapter adds to the built-in worker's time"""
        costs = adapter_cost.ratios(self.model, self.device, self.dtype, self.scratch, 3 * self.rounds)
        for name, ratios in costs.items():
            print(f"  {name}: {spread(100 * (ratio - 1) for ratio in ratios)} %")

    def publishing(self) -> None:
        """1B parameters of full weights, from the trainer to a worker, on the CPU in fp32"""
        model = machine.random_model(self.scratch / "billion", **machine.BILLION)
        engines = {"built-in worker": {}} | ({"SGLang": self.sglang} if self.sglang["command"] else {})
        with tempfile.TemporaryDirectory(dir=SHARED_MEMORY) as memory:
            folders = [Path(memory, name) for name in "ab"]
            writes = _apart(publishing.trainers_part, model, folders, self.rounds)
            copy = _apart(publishing.one_copy, folders[0])
            print(f"  One copy in memory takes {copy:.2f} s, and the trainer's part {spread(writes)} s")
            for name, inference in engines.items():
                loads = asyncio.run(
                    publishing.workers_part(model, inference, folders, self.scratch, self.rounds)
                )
                copies = ((write + load) / copy for write, load in zip(writes, loads, strict=True))
                print(f"  {name}: {spread(loads)} s to a first token, and {spread(copies)} copies in all")

    def memory(self) -> None:
        """one step on 8 x 4,096 tokens, with a tiny model of 151,936 tokens on the CPU"""
        dtype = plan_layout(ServerConfig(device="cpu"), detect_hardware()).dtype
        workload, peaks = MEMORY.on(machine.random_model(self.scratch / "tiny"), "cpu", dtype), []
        sides = {
            "Arbor's trainer": ArborSide,
            "TRL": TrlSide,
            "TRL at its thriftiest": partial(TrlSide, thrifty=True),
        }
        for name, kind in sides.items():
            with closing(kind(workload)) as side:
                idle, seconds = machine.peak_gib(side.processes()[:1]), side.step()["step"]
                peaks.append(machine.peak_gib(side.processes()[:1]))
            print(f"  {name}: {peaks[-1]:.2f} GiB at its peak, {idle:.2f} before the step; {seconds:.0f} s")
        print(f"  Arbor takes {peaks[0] / peaks[1]:.2f} and {peaks[0] / peaks[2]:.2f} of those")

    def scheduler(self) -> None:
        """the built-in worker's step for 256 sequences, with a model that answers at once"""
        folder, contexts = tiny.make_model(self.scratch / "instant"), (1000, 32000)
        times = [[scheduling.milliseconds_per_step(folder, n) for n in contexts] for _ in range(self.rounds)]
        for context, each in zip(contexts, zip(*times, strict=True), strict=True):
            print(f"  After {context:,} tokens: {spread(each)} ms")
        print(f"  The longer context takes {spread(long / short for short, long in times)} times as long")

    def server(self) -> None:
        """the server's CPU time for a request, with 256 clients and a worker that answers at once"""
        model = machine.tiny_model_like(self.scratch / "instant-like", self.model)
        with ExitStack() as stack:
            now, *earlier = [
                stack.enter_context(
                    server_cost.costed_server(each, model, self.scratch / f"costed-{each.name}")
                )
                for each in self._releases
            ]
            for name, settings in server_cost.REQUESTS.items():
                rounds = [
                    [each.chats(**settings) for each in (now, *earlier)] for _ in range(1 + self.rounds)
                ]
                self._report(name, rounds[1:], "ms")
            first, last = zip(*(now.turns() for _ in range(self.rounds)), strict=True)
        growth = spread(late / early for early, late in zip(first, last, strict=True))
        print(
            f"  An agent's first and fiftieth turn: {spread(first)} and {spread(last)} ms, or {growth} times"
        )

    @property
    def _releases(self) -> list[Release]:
        return [THIS, *filter(None, [self.earlier])]

    def _report(self, name: str, rounds: list[list[float]], unit: str) -> None:
        """Each round has a figure for each of the releases."""
        line = f"  {name}: {spread(each[0] for each in rounds)} {unit}"
        if self.earlier:
            before, shares = spread(then for _, then in rounds), spread(now / then for now, then in rounds)
            line += f". {self.earlier.name}: {before}. The ratio is {shares}"
        print(line, flush=True)

    def episodes(self) -> None:
        """the server's cost of a step of 128 rollouts with 5 and with 50 turns, on a tiny model"""
        short, long = map(agent_shape.cost_of_step, (5, 50))
        for name in ("stored_bytes", "zmq_bytes", "added_memory"):
            few, many = vars(short)[name] / 2**20, vars(long)[name] / 2**20
            print(f"  {name.replace('_', ' ')}: {few:.1f} and {many:.1f} MiB, or {many / few:.1f} times")
        holds = " and ".join(f"{1000 * each.longest_hold:.0f}" for each in (short, long))
        print(f"  The longest hold of the event loop: {holds} ms of CPU time")

    def stragglers(self) -> None:
        """`arbor.train` on separate devices, where one rollout in 45 has a long reply or slow tools"""
        with stragglers.server_with_two_devices(THIS, self.scratch / "stragglers") as (server, model):
            for (kind, pair), lora in itertools.product(stragglers.PAIRS.items(), (True, False)):
                rounds = [
                    [stragglers.pace(server, model, each, lora) for each in pair] for _ in range(self.rounds)
                ]
                slower = spread(uneven.step_seconds / even.step_seconds for even, uneven in rounds)
                print(f"  Uneven {kind}, {'an adapter' if lora else 'full weights'}: {slower} times the step")
                for name, paces in zip(("Even", "Uneven"), zip(*rounds, strict=True), strict=True):
                    _, trainer, worker, age = map(median, zip(*map(astuple, paces), strict=True))
                    busy = f"the trainer is busy for {trainer:.0%} of the time, the worker for {worker:.0%}"
                    print(f"    {name}: {busy}, and sample_age is {age:.2f}", flush=True)

    def scaling(self) -> None:
        """Arbor alone on the DSPy shape, as it is and ten times the size"""
        shapes = {"as it is": DSPY, "40 groups": replace(DSPY, groups=40)}
        for name, shape in (shapes | {"4,400 prompt tokens": replace(DSPY, shared=4000, own=400)}).items():
            workload = shape.on(self.model, self.device, self.dtype)
            with closing(ArborSide(workload)) as arbor:
                steps = [arbor.step() for _ in range(1 + self.rounds)][1:]
            report_split(
                f"{name}, {workload.prompt_tokens + workload.completion_tokens} distinct tokens", steps
            )

    def sharing(self) -> None:
        """the memory of a whole server with one run on the DSPy shape, and with four at once"""
        workload, peaks = DSPY.on(self.model, self.device, self.dtype), []
        for count in (1, 4):
            with closing(ArborSide(workload)) as arbor, ThreadPoolExecutor(count) as threads:
                runs = [arbor, *map(arbor.neighbour, range(1, count))]
                list(threads.map(lambda run: [run.step() for _ in range(1 + self.rounds)], runs))
                peaks.append(machine.held_gib(arbor.processes()))
        one, four = peaks
        print(f"  Memory after the last step: {one:.2f} and {four:.2f} GiB, or {four / one:.2f} times")

    def features(self) -> None:
        """each feature through each interface, on a small and a large input, beside a peer or its floor"""
        print(f"  {'':30}{'small: seconds, and times the floor':38}{'large':38}floor")
        for row, sizes in features.timed_rows(THIS, self.scratch / "features", self.rounds):
            cells = (
                f"{median(ours for ours, _ in each):<9.3g}{spread(a / b for a, b in each):29}"
                for each in sizes
            )
            print(f"  {row.name:30}{''.join(cells)}{row.floor_name}", flush=True)

    def cold(self) -> None:
        """from `import arbor` to the first trained step of a new server"""
        script = [sys.executable, str(Path(__file__).with_name("first_step.py")), self.model]
        rounds = [
            [float(subprocess.check_output([*each.wrapper, *script])) for each in self._releases]
            for _ in range(1 + self.rounds)
        ]
        self._report("A cold start", rounds[1:], "s")

    def dashboard(self) -> None:
        """the time to open its views in Chromium, with 500 runs in the storage"""
        from scripts.bench.dashboard import seconds_to_open

        times = seconds_to_open(self.rounds)
        least = median(each.in_a_new_tab for each in next(iter(times.values())))
        for view, rounds in times.items():
            new, linked = [each.in_a_new_tab for each in rounds], [each.by_a_link for each in rounds]
            print(f"  {view}: {spread(linked)} s by a link")
            print(f"    {spread(new)} s in a new tab, or {median(new) / least:.1f} times the first view")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m scripts.bench",
        description="Arbor against TRL without vLLM. A CPU's parts take about two hours on two cores.\n\n"
        + "\n".join(f"{name:10} {getattr(Bench, name).__doc__}" for name in PARTS)
        + "\n\nOn a GPU, these are the default:\n\n"
        + "\n".join(f"{name:10} {getattr(GpuBench, name).__doc__}" for name in GPU_PARTS),
        epilog="docs/models.md has the method.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS + GPU_PARTS)
    parser.add_argument(
        "--rounds", type=int, choices=range(1, 21), default=5, metavar="1..20", help="default: 5"
    )
    parser.add_argument(
        "--model", default=MODEL, help="a hub name, a folder, or `random` for 1.5B parameters"
    )
    parser.add_argument(
        "--arbor-config", type=Path, metavar="FILE", help="for the inference.command of SGLang"
    )
    parser.add_argument("--against", metavar="COMMIT", help="also time this commit, in the parts that can")
    arguments = parser.parse_args()

    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")
    os.environ.update(machine.first_gpu_only() | machine.one_cache_of_compiled_code())
    began = time.monotonic()
    inference = load_config(arguments.arbor_config).inference.model_dump(include={"command", "args"})
    layout = plan_layout(config := ServerConfig.parse({"inference": inference}), detect_hardware())
    devices = ", ".join(gpu.name for gpu in layout.hardware.gpus) or layout.device
    print(f"On {devices} in {layout.dtype}, with {layout.hardware.threads} threads")
    print("Figures are medians, with their range in brackets")
    with tempfile.TemporaryDirectory() as scratch:
        model, parts = arguments.model, arguments.parts or (GPU_PARTS if layout.device == "cuda" else PARTS)
        gpu_bench = GpuBench(layout, config.inference, arguments.rounds, Path(scratch))
        gpu_bench.compile_all_at_once(parts)
        if model == "random":
            model = machine.random_model(Path(scratch, "large"), **machine.LARGE)
            parts = [part for part in parts if part != "demo"]
            print("The demo is left out, since a random model cannot learn it")
        bench = Bench(
            model,
            layout.device,
            layout.dtype,
            arguments.rounds,
            Path(scratch),
            inference | {"engine": "sglang"},
            arguments.against and checked_out(arguments.against, Path(scratch)),
        )
        for name in parts:
            part = getattr(gpu_bench if name in GPU_PARTS else bench, name)
            print(f"{name}: {part.__doc__}", flush=True)
            part()
        print(f"That took {(time.monotonic() - began) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
