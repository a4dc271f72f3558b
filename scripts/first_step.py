"""Times a cold start: from `arbor serve` to a first trained step, through the public interface alone.

python scripts/first_step.py MODEL [ROUNDS]
"""

import statistics
import sys
import tempfile
import time

import arbor


def seconds_to_first_step(model: str) -> float:
    with tempfile.TemporaryDirectory() as storage:
        started = time.monotonic()
        try:
            client = arbor.Client(arbor.init(storage_path=storage, silent=True)["base_url"])
            run = client.start_run(model, lora=True, groups_per_step=1)
            run.step(run.sample("hello", n=4, max_tokens=4), range(4))
            assert run.update_model().groups["trained"] == 1
            return time.monotonic() - started
        finally:
            arbor.shutdown()


if __name__ == "__main__":
    model, rounds = sys.argv[1], int(sys.argv[2]) if len(sys.argv) > 2 else 3
    seconds_to_first_step(model)  # Fills the disk's cache, and downloads the model.
    times = [seconds_to_first_step(model) for _ in range(rounds)]
    print(f"{statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f})")
