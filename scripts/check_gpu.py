"""Checks that Arbor computes, learns and is fast on this machine. It downloads nothing.

python -m scripts.check_gpu

Each check is a process with a deadline. Without a GPU it uses the CPU.
"""

import argparse
import importlib.util
import os
import sys
import tempfile
import time
from concurrent.futures import wait
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import torch
from torch._dynamo.utils import counters

from arbor.cli.forecast import plan_for
from arbor.config.basics import GIB
from arbor.config.loading import load_config
from arbor.config.run import RunOptions
from arbor.config.server import ServerConfig
from arbor.errors import InvalidInput
from arbor.modeling.model import DTYPES, LanguageModel
from arbor.processes.devices import Layout, detect_hardware, plan_layout
from arbor.processes.process import Process
from arbor.processes.sites import python
from arbor.protocol.messages import Create, Forward, ForwardBackward, Lora, Loss, TrainingSequence, Turn
from arbor.protocol.tokens import floats
from arbor.runs.planning.planner import RunPlan
from arbor.sampling.models.outline import Outline, outline_of
from arbor.sampling.workers.engines import engines_for
from arbor.trainer.operations import Rank
from arbor.trainer.policies import Base
from arbor.worker.forward_passes import GRAPHS
from arbor.worker.row import KERNEL
from scripts import plans, published
from scripts.bench import machine
from scripts.bench.__main__ import Bench
from scripts.bench.arbor_side import ArborSide
from scripts.bench.figures import report_split
from scripts.bench.workloads import DSPY
from scripts.check_worker import CheckedWorker
from tests import tiny
from tests.jobs import finished, preferences, submit
from tests.servers import Server, greedy_reply, ok
from tests.training import NAME, changing_batch, gradient, random_groups, relative_error

SECONDS = {"precision": 180, "tree": 480, "compiling": 240, "worker": 480, "memory": 180}
SECONDS |= {"learning": 240, "sharding": 240, "large": 600, "hybrid": 480, "experts": 360, "speed": 300}
# Small, but with the head size that GPU kernels are built for.
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}


def require(what: str, value: float, low: float = 0, high: float = 1) -> None:
    print(f"  {what}: {value:.2g} (must be from {low:g} to {high:g})")
    if not low <= value <= high:
        sys.exit(1)


def require_fast_paths(model: LanguageModel, *names: str) -> None:
    """fla refuses to go backward on Hopper before Triton 3.7.1, and the plain kernel is then right."""
    faults = {name: fault for name, fault in model.fast_paths.faults.items() if "upgrade Triton" not in fault}
    for name in model.fast_paths.faults.keys() - faults.keys():
        print(f"  Without {name}, which needs a later Triton")
    missing = set(names) - model.fast_paths.proven if model.has_fast_paths else set()
    assert not faults, f"fast paths do not work here: {faults}"
    assert not missing, f"fast paths were not tried: {missing}"


@dataclass
class Checks:
    layout: Layout
    scratch: Path
    # How SGLang is started.
    engine: dict

    def _model(self, kind: str = "llama", **changes: object) -> Path:
        return tiny.make_model(self.scratch / kind, kind, **SHAPE | changes)

    def _gradient(
        self, folder: Path, device: str, dtype: str, lora: Lora | None = None, rows: bool = False
    ) -> dict:
        """Of 24 completions that share 300 tokens, in micro-batches. `rows` takes them one by one."""
        preamble = [3 + index * 7 % 300 for index in range(300)]
        samples = [rollout.samples[0] for group in random_groups([8, 8, 8]) for rollout in group.rollouts]
        batch = [
            TrainingSequence([Turn.of([*preamble, *each.turn.prompt], each.turn.completion)], floats(1))
            for each in samples
        ]
        rank = Rank(Base(str(folder), folder, DTYPES[dtype], torch.device(device)))
        rank.perform(Create(NAME, lora, 0, 400), [])
        model = rank.policies[NAME].current()
        assert model.takes_trees, "the model does not take trees"
        if rows:
            model.takes_trees = False
            model.module.set_attn_implementation("eager")
        rank.perform(ForwardBackward(NAME, Loss("cross_entropy")), batch)
        require_fast_paths(model, "FlexAttention", "compiled norms", "compiled logprobs")
        return {name: tensor.cpu() for name, tensor in gradient(rank).items()}

    def precision(self) -> None:
        """the gradient in the server's precision, against fp32 on the CPU"""
        folder, layout = self._model(), self.layout
        # Full weights are never trained in float16.
        kinds = {"an adapter": Lora(8, 16)} | ({} if layout.dtype == "float16" else {"full weights": None})
        for name, lora in kinds.items():
            ours, exact = (
                self._gradient(folder, layout.device, layout.dtype, lora),
                self._gradient(folder, "cpu", "float32", lora, rows=True),
            )
            require(f"Relative error of {name} in {layout.dtype}", relative_error(ours, exact), high=0.05)

    def tree(self) -> None:
        """the tree kernel's gradient against plain rows, both in fp32 on the device"""
        windowed = (self._model(kind, sliding_window=200) for kind in ("mistral", "gemma2", "gpt_oss"))
        for folder in (self._model(), *windowed, self._model("qwen3_5_text")):
            tree, rows = (
                self._gradient(folder, self.layout.device, "float32", rows=rows) for rows in (False, True)
            )
            # fla multiplies fp32 in TF32.
            bound = 1e-2 if folder.name == "qwen3_5_text" and self.layout.device == "cuda" else 2e-3
            require(f"Relative error on {folder.name}", relative_error(tree, rows), high=bound)

    def compiling(self) -> None:
        """twenty steps of changing lengths compile nothing after the first"""
        folder, layout = self._model("qwen3"), self.layout
        large = [TrainingSequence([Turn.of([own] * 200, range(300))], floats(1)) for own in range(64)]
        for lora in (Lora(8, 16), None)[: 1 + (layout.dtype != "float16")]:
            rank, graphs = (
                Rank(Base(str(folder), folder, DTYPES[layout.dtype], torch.device(layout.device))),
                [],
            )
            rank.perform(Create(NAME, lora, 0, 2**15), [])
            for step in range(20):
                for operation in (ForwardBackward(NAME, Loss("ppo")), Forward(NAME))[: 1 + (step > 9)]:
                    rank.perform(operation, changing_batch(step))
                graphs.append(counters["stats"]["unique_graphs"])
            # What no compiled variant fits would otherwise run uncompiled, without a word.
            with patch("arbor.modeling.compiling._OUTSIDE_A_PROOF", "fail_on_recompile"):
                rank.perform(ForwardBackward(NAME, Loss("ppo")), large)
            require_fast_paths(
                rank.policies[NAME].current(), "compiled gates", "the compiled rotary embedding"
            )
            require(
                f"Graphs beyond the first step's {graphs[0]}",
                counters["stats"]["unique_graphs"] - graphs[0],
                high=0,
            )

    def worker(self) -> None:
        """the built-in worker's kernel and graphs against transformers, with adapters and sampling options"""
        dtype, windowed = self.layout.dtype, {"sliding_window": 200}
        cases = [("llama", "float32", {"head_dim": 96}), ("llama", "float16", {}), ("qwen3", dtype, {})]
        cases += [("gemma2", "float32", windowed), ("gpt_oss", "float32", windowed), ("qwen2_moe", dtype, {})]
        for kind, precision, changes in [*cases, ("qwen3_5_text", dtype, {}), ("nemotron_h", "float32", {})]:
            folder = self._model(kind, **changes)
            worker = CheckedWorker(folder, DTYPES[precision], torch.device(self.layout.device))
            for seed, name in enumerate(["first", "second"]):
                worker.load_adapter(name, seed)
            errors = [worker.mean_error([None, "first", "second"], 20), worker.mean_error(["first"], 3)]
            graphs, bound = worker.graphs, 1e-4 if precision == "float32" else 0.05
            errors.append(worker.mean_error(["second"], 3))
            require(f"Mean error of a logprob on {kind} in {precision}", max(errors), high=bound)
            assert worker.graphs == graphs, "another version of the adapter was captured anew"
            assert worker.follows_penalties_and_a_grammar()
            require_fast_paths(worker.model, KERNEL, GRAPHS)

    def memory(self) -> None:
        """a pass keeps to the planner's estimate, and the trainer then gives the memory back"""
        if self.layout.device != "cuda":
            print("  Left out, since it needs an NVIDIA GPU")
            return
        folder = self._published("Qwen3-0.6B")
        plan = self._plan(outline_of(str(folder)))
        trainer, batches = plan.trainer, plan.micro_batches_beside(plan.workers)
        rank = Rank(Base(str(folder), folder, DTYPES[trainer.dtype], torch.device("cuda")))
        rank.perform(batches.applied_to(Create(NAME, Lora(16, 64), 0, 1)), [])
        batch = [
            TrainingSequence([Turn.of([own] * 256, [5] * 256)], floats(1))
            for own in range(batches.tokens // 512)
        ]
        for operation in (ForwardBackward(NAME, Loss("cross_entropy")), Forward(NAME)):
            rank.perform(operation, batch)
            kept = (torch.cuda.memory_reserved() - trainer.resident_bytes) / GIB
            require(f"GiB beyond the plan after {type(operation).__name__}", kept, low=-2, high=0)
        planned = trainer.resident_bytes + trainer.step_bytes(batches)
        require(
            f"The peak in {batches}, as a share of the plan",
            torch.cuda.max_memory_reserved() / planned,
            0.4,
            1.2,
        )

    def large(self) -> None:
        """the largest Qwen3 of up to 8B that the planner accepts on one GPU, with no option set"""
        for name in (
            ("Qwen3-8B", "Qwen3-4B", "Qwen3-1.7B", "Qwen3-0.6B") if self.layout.device == "cuda" else ()
        ):
            try:
                self._plan(plans.outline(name))
            except InvalidInput:
                continue
            print(f"  {name}")
            return self._share_one_device(self._published(name))
        return self._share_one_device(self._model("qwen3"))

    def hybrid(self) -> None:
        """the same with Qwen3.5-0.8B, which has recurrent layers"""
        # SGLang would warm up on an image, for which the small tokenizer has no tokens.
        self.engine["args"] += ["--skip-server-warmup"]
        on_a_gpu = self.layout.device == "cuda"
        self._share_one_device(self._published("Qwen3.5-0.8B") if on_a_gpu else self._model("qwen3_5_text"))

    def experts(self) -> None:
        """the same with two layers of Qwen3-30B-A3B, a mixture of experts"""
        on_a_gpu = self.layout.device == "cuda"
        self._share_one_device(
            self._published("Qwen3-30B-A3B", num_hidden_layers=2) if on_a_gpu else self._model("qwen2_moe")
        )

    def _published(self, name: str, **changes: object) -> Path:
        return published.write_random_model(name, self.scratch / name, self.layout.device, **changes)

    def _on_one_device(self) -> dict:
        gpus = {"gpu_ids": 0} if self.layout.device == "cuda" else {}
        inference = self.engine | gpus | {"release_cache": True}
        return {"device": "auto", "dtype": "auto", "inference": inference, "training": gpus}

    def _plan(self, model: Outline) -> RunPlan:
        config = ServerConfig.parse(self._on_one_device())
        return plan_for(config, model, self.layout.hardware, RunOptions(lora=True))

    def _share_one_device(self, folder: Path) -> None:
        """The trainer takes the cache's memory for steps, and for a DPO job's passes that have no step."""
        plan = self._plan(outline_of(str(folder)))
        print(f"  With {plan.workers.setup.engine.name}, in {plan.micro_batches_beside(plan.workers)}")
        with Server(self.scratch / "server", self._on_one_device()) as server:
            run = server.client.start_run(str(folder), lora=True, groups_per_step=1, learning_rate=1e-3)
            ((worker, http),) = server.workers().items()
            if plan.workers.leaves_room_for_a_trainer:
                limits = ok(http.get("/server_info"))
                cache = limits.get("max_total_num_tokens") or limits["max_req_input_len"]
                require("Its cache, as a share of the plan", cache / plan.workers.cache_tokens, 0.98, 1.02)
            before, gaps = greedy_reply(server, run.model)[1], []
            for _ in range(3):
                samples = run.sample("the quick brown fox " * 100, n=16, max_tokens=32, ignore_eos=True)
                run.step(samples, list(range(16)))
                gaps.append(run.update_model().metrics["logprob_gap"])
            slower = [
                each for each in run.status().warnings if "slower without" in each and "Triton" not in each
            ]
            assert not slower, slower
            run.terminate()  # Its workers stay. A small GPU has no room for two adapters' optimizers.
            pairs = preferences(8)
            finished(server, submit(server, folder, pairs, "dpo", pairs, n_epochs=1, batch_size=8))
            moved = max(abs(a - b) for a, b in zip(before, greedy_reply(server, run.model)[1], strict=False))
            require("What the adapter changes in a logprob", moved, low=1e-3, high=100)
            require("The largest sampler-trainer gap", max(gaps), high=0.1)
            require("Workers that died", worker not in server.workers(), high=0)

    def learning(self) -> None:
        """an adapter learns through a whole server"""
        self._learn({}, lora=True, learning_rate=3e-3)

    def sharding(self) -> None:
        """full weights learn through a whole server, on two FSDP2 ranks where there are the devices"""
        ranks = 2 if self.layout.device == "cpu" or len(self.layout.hardware.gpus) > 1 else 1
        print(f"  On {ranks} rank(s)")
        self._learn({"training": {"processes": ranks, "fsdp": True}}, learning_rate=1e-3)

    def _learn(self, config: dict, **options: object) -> None:
        settings = {
            "device": "auto",
            "dtype": "auto",
            "inference": self.engine | {"workers": 1, "max_total_tokens": 8192},
        }
        with Server(self.scratch / "server", settings | {"training": {"processes": 1}} | config) as server:
            run, steps = server.client.start_run(str(self._model()), groups_per_step=4, **options), []
            for _ in range(20):
                for samples in run.sample_many(
                    ["one", "two", "three", "four"], n=16, max_tokens=4, ignore_eos=True
                ):
                    run.step(samples, [fmean(c.islower() for c in each.text or "?") for each in samples])
                steps.append(run.update_model().metrics)
            run.terminate()
        print(f"  The share of small letters in its samples began at {steps[0]['reward']:.2f}")
        require("Its rise", steps[-1]["reward"] - steps[0]["reward"], low=0.25)
        require(
            "The largest sampler-trainer gap", max(step.get("logprob_gap", 0) for step in steps), high=0.1
        )

    def speed(self) -> None:
        """the benchmark's DSPy shape against TRL, on a random model: of 1.5B parameters, or tiny on a CPU"""
        shape = machine.LARGE if self.layout.device == "cuda" else {}
        model = machine.random_model(self.scratch / "model", **shape)
        if all(map(importlib.util.find_spec, ("datasets", "pyarrow", "pandas"))):
            return Bench(model, self.layout.device, self.layout.dtype, rounds=2, scratch=self.scratch).dspy()
        print("  TRL is left out, since it needs datasets, pyarrow and pandas")
        with closing(ArborSide(DSPY.on(model, self.layout.device, self.layout.dtype))) as arbor:
            return report_split("Arbor", [arbor.step() for _ in range(3)][1:])


def run_apart(name: str, seconds: float, scratch: Path) -> bool:
    print(f"{name}: {getattr(Checks, name).__doc__}", flush=True)
    started = time.monotonic()
    environment = {"PYTHONPATH": _path()} | (machine.first_gpu_only() if name == "speed" else {})
    process = Process(
        name, python("scripts.check_gpu", *sys.argv[1:], "--within", name), scratch, environment
    )
    in_time = bool(wait([process.ended], seconds).done)
    process.terminate()
    passed = "exited with status 0" in str(process.ended.result()).partition(". Its log")[0] and in_time
    lines = process.log.read_text(errors="replace").splitlines()
    print(*([line for line in lines if line.startswith("  ")] if passed else lines[-40:]), sep="\n")
    verdict = "passed" if passed else "FAILED" if in_time else "RAN OUT OF TIME; --patience gives it more"
    print(f"  {verdict}, after {time.monotonic() - started:.0f} s", flush=True)
    return passed


def _path() -> str:
    return os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.getenv("PYTHONPATH")]))


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m scripts.check_gpu", description=__doc__.partition("\n")[0]
    )
    parser.add_argument("--only", nargs="+", choices=SECONDS, default=list(SECONDS))
    parser.add_argument("--patience", type=float, default=1, help="multiplies the deadlines")
    parser.add_argument(
        "--arbor-config",
        type=Path,
        metavar="FILE",
        help="for the inference.engine, command and args to learn with",
    )
    parser.add_argument("--within", help=argparse.SUPPRESS)
    arguments = parser.parse_args()

    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    os.environ.update(machine.one_cache_of_compiled_code())
    engine = load_config(arguments.arbor_config).inference.model_dump(include={"engine", "command", "args"})
    layout = plan_layout(config := ServerConfig.parse({"inference": engine}), detect_hardware())
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.within:
            return getattr(Checks(layout, Path(scratch), engine), arguments.within)()
        devices = ", ".join(gpu.name for gpu in layout.hardware.gpus) or f"{layout.device}, with no GPU"
        preferred = engines_for(config.inference, layout)[0]
        print(f"On {devices}, in {layout.dtype}, with the {preferred.name} engine")
        os.environ["TMPDIR"] = scratch  # What a check that is stopped leaves behind goes too.
        passed = [
            run_apart(name, SECONDS[name] * arguments.patience, Path(scratch)) for name in arguments.only
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
