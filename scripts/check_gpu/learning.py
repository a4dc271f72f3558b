"""A task that a random model learns in twenty steps."""

from statistics import fmean
from typing import Any

from scripts.check_gpu.card import Card
from scripts.check_gpu.verdicts import require


def learning(card: Card) -> None:
    """an adapter learns through a whole server"""
    _learn(card, {}, lora=True, learning_rate=3e-3)


def sharding(card: Card) -> None:
    """full weights learn through a whole server, on two FSDP2 ranks where there are the devices"""
    ranks = 2 if card.device == "cpu" or len(card.hardware.gpus) > 1 else 1
    print(f"  On {ranks} rank(s)")
    _learn(card, {"training": {"processes": ranks, "fsdp": True}}, learning_rate=1e-3)


def _learn(card: Card, config: dict[str, Any], **options: object) -> None:
    inference = card.engine | {"workers": 1, "max_total_tokens": 8192}
    with card.server({"inference": inference, "training": {"processes": 1}} | config) as server:
        run, steps = server.client.start_run(str(card.tiny()), groups_per_step=4, **options), []
        for _ in range(20):
            for samples in run.sample_many(
                ["one", "two", "three", "four"], n=16, max_tokens=4, ignore_eos=True
            ):
                run.step(samples, [fmean(c.islower() for c in each.text or "?") for each in samples])
            steps.append(run.update_model().metrics)
        run.terminate()
    print(f"  The share of small letters in its samples began at {steps[0]['reward']:.2f}")
    require("Its rise", steps[-1]["reward"] - steps[0]["reward"], low=0.25)
    require("The largest sampler-trainer gap", max(step.get("logprob_gap", 0) for step in steps), high=0.1)
