"""python -m scripts.chaos [KILLS] [SEED]"""

import os
import sys
import tempfile
from pathlib import Path

import torch

from scripts.chaos import unleash

# Sums round the same way only on the same number of threads.
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", TINKER_TELEMETRY="0")
torch.set_num_threads(1)
kills, seed = map(int, [*sys.argv[1:], *["50", "0"][len(sys.argv) - 1 :]])
with tempfile.TemporaryDirectory() as scratch:
    print(report := unleash(Path(scratch), kills, seed))
sys.exit(bool(report.faults()))
