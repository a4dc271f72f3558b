"""Measures what 200 rated replies teach: as a log, as an alias's feedback, and by SFT on the liked ones.

python -m scripts.rated_replies [SEED ...]

The replies are the base model's own, on the demo's task. One is liked if it is exactly the destination.
"""

import io
import json
import math
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import openai

import arbor
from arbor.cli.demo_task import held_out_trips, training_trips

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRIPS, HELD_OUT, MAX_TOKENS = training_trips(200), held_out_trips(90), 12
SFT_BATCH = 8


def liked_share(client: arbor.Client, model: str) -> float:
    replies = client.sample_many(model, [trip.messages for trip in HELD_OUT], n=4, max_tokens=MAX_TOKENS)
    pairs = zip(HELD_OUT, replies, strict=True)
    return round(fmean(trip.is_exact(sample.text) for trip, samples in pairs for sample in samples), 2)


def fine_tuned(url: str, lines: list[dict[str, object]], epochs: int, seed: int) -> str:
    with openai.OpenAI(base_url=url, api_key="none") as sdk:
        content = io.BytesIO("\n".join(map(json.dumps, lines)).encode())
        job = sdk.fine_tuning.jobs.create(
            model=MODEL,
            training_file=sdk.files.create(file=("liked.jsonl", content), purpose="fine-tune").id,
            hyperparameters={"n_epochs": epochs, "batch_size": SFT_BATCH},
            seed=seed,
            extra_body={"lora": True, "save_steps": 1000},
        )
        while (job := sdk.fine_tuning.jobs.retrieve(job.id)).status in ("queued", "running"):
            time.sleep(0.5)
    return str(job.fine_tuned_model)


def measure(url: str, folder: Path, seed: int) -> dict[str, float]:
    client, alias, log = arbor.Client(url), f"app-{seed}", folder / f"{seed}.jsonl"
    client.promote(alias, MODEL)
    client.configure_alias(alias, keep_replies_hours=1)
    for number, trip in enumerate(TRIPS):
        (reply,) = client.sample(alias, trip.messages, max_tokens=MAX_TOKENS, seed=1000 * seed + number)
        client.feedback(alias, reply, trip.is_exact(reply.text))
    client.export_feedback(alias, log)
    liked = [line for line in map(json.loads, log.read_text().splitlines()) if line["reward"]]
    with client.start_candidate(alias, seed=seed) as candidate:
        pass
    from_log = arbor.train(MODEL, logs=log, seed=seed, client=client)
    steps = client.get_run(from_log.job_id).status().step
    models = {
        "before": alias,
        "log": from_log.model,
        "feedback": candidate.model,
        "SFT": fine_tuned(url, liked, 3, seed),
        "SFT for as many steps": fine_tuned(
            url, liked, round(steps / math.ceil(len(liked) / SFT_BATCH)), seed
        ),
    }
    return {"seed": seed, "liked": len(liked)} | {
        name: liked_share(client, each) for name, each in models.items()
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        base_url = arbor.init(storage_path=Path(scratch, "storage"))["base_url"]
        for chosen in map(int, sys.argv[1:] or "123"):
            print(json.dumps(measure(base_url, Path(scratch), chosen)), flush=True)
        arbor.shutdown()
