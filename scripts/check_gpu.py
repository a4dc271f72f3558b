"""Checks that Arbor computes, learns and is fast on this machine. It downloads nothing.

python -m scripts.check_gpu

Each check is a process with a deadline, and those add up to under ten minutes. Without a GPU it uses the CPU.
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import wait
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch

from arbor.config.loading import load_config
from arbor.config.server import ServerConfig
from arbor.modeling.model import DTYPES
from arbor.processes.devices import Layout, detect_hardware, plan_layout
from arbor.processes.process import Process
from arbor.processes.sites import python
from arbor.protocol.messages import Create, ForwardBackward, Lora, Loss, TrainingSequence, Turn
from arbor.protocol.tokens import floats
from arbor.sampling.workers.engines import choose_engine
from arbor.trainer.flex import FlexTreeAttention
from arbor.trainer.operations import Rank
from arbor.trainer.policies import Base
from scripts.bench import machine
from scripts.bench.__main__ import Bench
from tests import tiny
from tests.servers import Server
from tests.training import NAME, gradient, random_groups, relative_error

SECONDS = {"precision": 60, "tree": 60, "learning": 130, "sharding": 130, "speed": 190}
# Small, but with the head size that GPU kernels are built for.
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}


def require(what: str, value: float, low: float = 0, high: float = 1) -> None:
    print(f"  {what}: {value:.2g} (must be from {low:g} to {high:g})")
    if not low <= value <= high:
        sys.exit(1)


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
        """Of 24 completions whose prompts share 300 tokens. `rows` takes them one by one."""
        preamble = [3 + index * 7 % 300 for index in range(300)]
        samples = [rollout.samples[0] for group in random_groups([8, 8, 8]) for rollout in group.rollouts]
        batch = [
            TrainingSequence([Turn.of([*preamble, *each.turn.prompt], each.turn.completion)], floats(1))
            for each in samples
        ]
        rank = Rank(Base(str(folder), folder, DTYPES[dtype], torch.device(device)))
        rank.perform(Create(NAME, lora, 0, 2048), [])
        model = rank.policies[NAME].current()
        assert model.takes_trees, "the model does not take trees"
        assert device != "cuda" or model.attention is FlexTreeAttention, "FlexAttention does not work here"
        if rows:
            model.takes_trees = False
            model.module.set_attn_implementation("eager")
        rank.perform(ForwardBackward(NAME, Loss("cross_entropy")), batch)
        return {name: tensor.cpu() for name, tensor in gradient(rank).items()}

    def precision(self) -> None:
        """the gradient in the server's precision, against fp32 on the CPU"""
        folder, layout = self._model(), self.layout
        for name, lora in {"an adapter": Lora(8, 16), "full weights": None}.items():
            ours, exact = (
                self._gradient(folder, layout.device, layout.dtype, lora),
                self._gradient(folder, "cpu", "float32", lora, rows=True),
            )
            require(f"Relative error of {name} in {layout.dtype}", relative_error(ours, exact), high=0.05)

    def tree(self) -> None:
        """the tree kernel's gradient against plain rows, both in fp32 on the device"""
        for folder in (self._model(), self._model("mistral", sliding_window=200)):
            tree, rows = (
                self._gradient(folder, self.layout.device, "float32", rows=rows) for rows in (False, True)
            )
            require(f"Relative error on {folder.name}", relative_error(tree, rows), high=2e-3)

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
        Bench(model, self.layout.device, self.layout.dtype, rounds=2, scratch=self.scratch).dspy()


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
    engine = load_config(arguments.arbor_config).inference.model_dump(include={"engine", "command", "args"})
    layout = plan_layout(config := ServerConfig.parse({"inference": engine}), detect_hardware())
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.within:
            return getattr(Checks(layout, Path(scratch), engine), arguments.within)()
        devices = ", ".join(gpu.name for gpu in layout.hardware.gpus) or f"{layout.device}, with no GPU"
        print(
            f"On {devices}, in {layout.dtype}, with the {choose_engine(config.inference, layout).name} engine"
        )
        os.environ["TMPDIR"] = scratch  # What a check that is stopped leaves behind goes too.
        passed = [
            run_apart(name, SECONDS[name] * arguments.patience, Path(scratch)) for name in arguments.only
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
