"""The list of checks, and running each in a process of its own."""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path

from arbor.config.loading import load_config
from arbor.config.server import ServerConfig
from arbor.processes.devices import detect_hardware, plan_layout
from arbor.processes.process import Process
from arbor.processes.sites import python
from arbor.sampling.workers.engines import engines_for
from scripts import check_gpu
from scripts.bench import machine
from scripts.check_gpu import features, gradients, learning, memory, one_device, speed, workers
from scripts.check_gpu.card import Card

# Each check, with its deadline in seconds.
SECONDS: dict[Callable[[Card], None], int] = {
    gradients.precision: 180,
    gradients.tree: 480,
    gradients.compiling: 240,
    workers.worker: 480,
    features.nf4: 480,
    features.expert_adapters: 480,
    features.long_rollouts: 480,
    memory.memory: 180,
    memory.memory_nf4: 300,
    memory.memory_experts: 300,
    memory.memory_long: 480,
    learning.learning: 240,
    learning.sharding: 240,
    one_device.sharing: 600,
    one_device.large: 900,
    one_device.large_nf4: 900,
    one_device.hybrid: 480,
    one_device.experts: 360,
    speed.speed: 300,
}
CHECKS = {check.__name__: check for check in SECONDS}


def run_apart(name: str, seconds: float, scratch: Path) -> bool:
    print(f"{name}: {CHECKS[name].__doc__}", flush=True)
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
    return os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.getenv("PYTHONPATH")]))


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m scripts.check_gpu", description=check_gpu.__doc__.partition("\n")[0]
    )
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--patience", type=float, default=1, help="multiplies the deadlines")
    parser.add_argument(
        "--memory",
        type=float,
        metavar="GIB",
        help="makes each GPU behave as a card of this size, in all checks but `speed`",
    )
    parser.add_argument(
        "--arbor-config",
        type=Path,
        metavar="FILE",
        help="for the inference.engine, command and args to learn with",
    )
    parser.add_argument("--within", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.memory is not None and not 1 <= arguments.memory < 1000:
        parser.error("--memory is in GiB, such as 24")
    return arguments


def main() -> None:
    arguments = _arguments()
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    os.environ.update(machine.one_cache_of_compiled_code())
    engine = load_config(arguments.arbor_config).inference.model_dump(include={"engine", "command", "args"})
    layout = plan_layout(config := ServerConfig.parse({"inference": engine}), detect_hardware())
    with tempfile.TemporaryDirectory() as scratch:
        if name := arguments.within:
            # The benchmark starts its own servers, which would plan for the whole card.
            gib = None if name == "speed" else arguments.memory
            return CHECKS[name](Card(layout, Path(scratch), engine, gib))
        devices = ", ".join(gpu.name for gpu in layout.hardware.gpus) or f"{layout.device}, with no GPU"
        cap = f", capped at {arguments.memory:g} GiB" if arguments.memory else ""
        preferred = engines_for(config.inference, layout)[0]
        print(f"On {devices}{cap}, in {layout.dtype}, with the {preferred.name} engine")
        passed = []
        for name in arguments.only:
            # What a check that is stopped leaves behind goes at once, since the next may need the disk.
            with tempfile.TemporaryDirectory(dir=scratch) as own:
                os.environ["TMPDIR"] = own
                passed.append(run_apart(name, SECONDS[CHECKS[name]] * arguments.patience, Path(own)))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
