"""Prints the seconds from a new process to a first trained step. It uses only what every release has.

python first_step.py MODEL
"""

import sys
import tempfile
import time


def seconds_to_first_step(model: str, storage: str) -> float:
    started = time.monotonic()
    import arbor

    try:
        client = arbor.Client(arbor.init(storage_path=storage, silent=True)["base_url"])
        run = client.start_run(model, lora=True, groups_per_step=1, learning_rate=1e-4)
        run.step(run.sample("hello", n=4, max_tokens=4), range(4))
        assert run.update_model().groups["trained"] == 1
        return time.monotonic() - started
    finally:
        arbor.shutdown()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(seconds_to_first_step(sys.argv[1], folder))
