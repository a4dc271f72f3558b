"""Two long runs on a tiny model: 256 samplers through 50 publishes, then 1,000 steps watched for growth.

python -m scripts.soak
"""

import os
import sys
import tempfile
from pathlib import Path

import arbor
from tests import tiny
from tests.servers import Server, constant_load, post_group

# Low, so that the run spends most of its steps at these limits.
CONFIG = {"limits": {"stored_samples": 400, "stored_groups": 100}, "training": {"save_seconds": 2}}
OPTIONS = {"lora": True, "learning_rate": 1e-4, "groups_per_step": 1, "save_steps": 50, "save_total_limit": 2}
ALLOWED_GROWTH = {"memory MiB": 20, "descriptors": 8, "weights MiB": 1.5, "data MiB": 1}


def publish_under_load(run: arbor.Run) -> None:
    with constant_load(run, clients=256) as versions:
        for _ in range(50):
            post_group(run)
            run.update_model()
    print(f"256 samplers: {len(versions)} requests on {len(set(versions))} versions, and none failed")


def usage(server: Server) -> dict[str, float]:
    processes = [server.process, *server.process.children(recursive=True)]
    sizes = {file: file.stat().st_size / 2**20 for file in server.storage.rglob("*") if file.is_file()}
    data = {file for file in sizes if ".db" in file.name or "payloads" in file.parts}
    return {
        "memory MiB": sum(process.memory_info().rss for process in processes) / 2**20,
        "descriptors": sum(process.num_fds() for process in processes),
        "weights MiB": sum(sizes[file] for file in sizes.keys() - data if "runs" in file.parts),
        "data MiB": sum(sizes[file] for file in data),
    }


def what_grows(server: Server, run: arbor.Run) -> list[str]:
    readings = {}
    for step in range(1, 1001):
        post_group(run)
        if step % 200 == 0:
            run.checkpoint("reading")
            readings[step] = usage(server)
            print(f"Step {step}:", ", ".join(f"{name} {value:.1f}" for name, value in readings[step].items()))
    return [
        name for name, most in ALLOWED_GROWTH.items() if readings[1000][name] - readings[200][name] > most
    ]


if __name__ == "__main__":
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    with tempfile.TemporaryDirectory() as scratch:
        model = str(tiny.make_model(Path(scratch, "model")))
        with Server(Path(scratch, "load")) as server:
            publish_under_load(server.client.start_run(model, max_staleness=1, **OPTIONS))
        with Server(Path(scratch, "steps"), CONFIG) as server:
            grown = what_grows(server, server.client.start_run(model, **OPTIONS))
    sys.exit(f"These grew: {grown}" if grown else 0)
