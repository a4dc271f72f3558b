"""`arbor demo`: trains a small model on a toy task with `arbor.train`, to show that it learns."""

import time
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from arbor.cli.demo_task import Trip, held_out_trips, training_trips
from arbor.client.rollouts.episodes import Episode
from arbor.client.training.train import train
from arbor.errors import ArborError
from arbor.processes import embedded

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 12
MAX_TOKENS = 6
TRAINING, HELD_OUT = 200, 64
SCORE_TO_REACH = 0.8


def run_demo(config: Path | None, storage: Path | None) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True)
    started = time.monotonic()
    console.print(f"Teaching {MODEL} to name a trip's destination, and nothing else.")
    console.print("A first run downloads 270 MB.")
    answers: dict[Trip, list[str]] = {trip: [] for trip in held_out_trips(HELD_OUT)}

    def rollout(trip: Trip, episode: Episode) -> float:
        if not episode.is_validation:
            return trip.reward(episode.sample(trip.messages).text)
        answer = episode.sample(trip.messages, temperature=0).text
        answers[trip].append(answer)
        return trip.is_exact(answer)

    try:
        result = train(
            MODEL,
            training_trips(TRAINING),
            rollout,
            validation=list(answers),
            steps=STEPS,
            validate_every=STEPS,
            storage_path=storage,
            config_path=config,
            max_completion_length=MAX_TOKENS,
            suffix="demo",
        )
    finally:
        embedded.shutdown()

    table = Table("Held-out request", "Before", "After")
    for trip, (old, new) in list(answers.items())[:4]:
        table.add_row(Text(trip.request), Text(old), Text(new))
    console.print(table, soft_wrap=False)
    before, after = result.scores[0], result.scores[STEPS]
    console.print(f"Held-out exact match: {before:.2f} before, {after:.2f} after")
    console.print(f"Checkpoint: {result.model}")
    console.print(f"Took {time.monotonic() - started:.0f} s")
    if after <= max(SCORE_TO_REACH, before):
        raise ArborError(f"the model did not learn: the score should rise above {SCORE_TO_REACH}")
