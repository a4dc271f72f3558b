"""Learning runs for each kind of signal, on SmolLM2-135M. docs/performance.md has their results.

python -m scripts.signals EXPERIMENT [SEED ...]
"""

import sys
import tempfile

import arbor
from scripts.signals import experiments
from scripts.signals.curves import Bench

NAMES = ("calls", "replies", "teacher", "hint", "judge", "judge_demo", "head", "normaliser")

if len(sys.argv) < 2 or sys.argv[1] not in NAMES:
    sys.exit(f"{__doc__}\nThe experiments are {', '.join(NAMES)}.")
name, seeds = sys.argv[1], list(map(int, sys.argv[2:])) or [0, 1, 2]
with tempfile.TemporaryDirectory() as storage:
    try:
        url = arbor.init(storage_path=storage)["base_url"]
        for seed in seeds:
            for label, result in getattr(experiments, name)(Bench(url, seed)):
                print(f"{name}, seed {seed}, {label}: {result}", flush=True)
    finally:
        arbor.shutdown()
