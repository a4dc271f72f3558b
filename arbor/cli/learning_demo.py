"""`arbor demo`: a whole training run through the public client."""

import time
from pathlib import Path
from statistics import fmean

from rich.console import Console
from rich.table import Table
from rich.text import Text

from arbor.cli.demo_task import Trip, held_out_trips, training_trips
from arbor.client import Client, Run
from arbor.errors import ArborError
from arbor.processes import embedded

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 15
GROUPS_PER_STEP = 4
GROUP_SIZE = 8
MAX_TOKENS = 6
HELD_OUT = 64
SCORE_TO_REACH = 0.8


def run_demo(config: Path | None, storage: Path | None) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True)
    started = time.monotonic()
    console.print(f"Teaching {MODEL} to name a trip's destination, and nothing else.")
    held_out = held_out_trips(HELD_OUT)
    try:
        with console.status("Starting the server, the trainer and the worker (a first run downloads 270 MB)"):
            client = Client(embedded.init(storage_path=storage, silent=True, config_path=config)["base_url"])
            run = client.start_run(
                MODEL,
                lora_config={"r": 8, "lora_alpha": 16},
                learning_rate=5e-4,
                groups_per_step=GROUPS_PER_STEP,
                max_completion_length=MAX_TOKENS,
                suffix="demo",
            )
        with run:
            before = _answer(run, held_out)
            console.print(f"Held-out exact match before: {_score(held_out, before):.2f}")
            _train(run, console)
            after = _answer(run, held_out)
        checkpoint = run.status().checkpoints["final"]
    finally:
        embedded.shutdown()

    table = Table("Held-out request", "Before", "After")
    for trip, old, new in list(zip(held_out, before, after, strict=True))[:4]:
        table.add_row(Text(trip.request), Text(old), Text(new))
    console.print(table, soft_wrap=False)
    score = _score(held_out, after)
    console.print(f"Held-out exact match: {_score(held_out, before):.2f} before, {score:.2f} after")
    console.print(f"Checkpoint: {checkpoint}")
    console.print(f"Took {time.monotonic() - started:.0f} s")
    if score <= max(SCORE_TO_REACH, _score(held_out, before)):
        raise ArborError(f"the model did not learn: the score should rise above {SCORE_TO_REACH}")


def _train(run: Run, console: Console) -> None:
    trips = training_trips(STEPS * GROUPS_PER_STEP)
    for step in range(STEPS):
        batch = trips[step * GROUPS_PER_STEP : (step + 1) * GROUPS_PER_STEP]
        groups = run.sample_many([trip.messages for trip in batch], n=GROUP_SIZE, seed=step)
        for trip, samples in zip(batch, groups, strict=True):
            run.step(samples, [trip.reward(sample.text) for sample in samples])
        reward = run.update_model().metrics["reward"]
        console.print(f"Step {step + 1:2}/{STEPS}  reward {reward:.2f}  {'#' * round(reward * 40)}")


def _answer(run: Run, trips: list[Trip]) -> list[str]:
    return [samples[0].text for samples in run.sample_many([trip.messages for trip in trips], temperature=0)]


def _score(trips: list[Trip], answers: list[str]) -> float:
    return fmean(trip.is_exact(answer) for trip, answer in zip(trips, answers, strict=True))
