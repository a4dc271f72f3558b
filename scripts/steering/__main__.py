"""Trains each task at fixed rates, at `auto` and at 1e-2, and prints a table of how the runs ended."""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

import arbor
from scripts.steering.tasks import TASKS, Row, Task, names_it

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RATES = ["default", "auto", "1e-2", "4e-4", "4e-5"]


def _replies(completions: list[Any], answers: list[str], decoys: list[str]) -> list[tuple[Row, str]]:
    return [
        ({"answer": answer, "decoy": decoy}, completion[-1]["content"])
        for completion, answer, decoy in zip(completions, answers, decoys, strict=True)
    ]


def outcome_of(client: arbor.Client, task: Task, rate: str, seed: int, steps: int) -> dict[str, Any]:
    rollouts = 0

    def named(completions: list[Any], answer: list[str], decoy: list[str], **_: Any) -> list[float]:
        nonlocal rollouts
        rollouts += len(completions)
        return [names_it(*each) for each in _replies(completions, answer, decoy)]

    def solved(completions: list[Any], answer: list[str], decoy: list[str], **_: Any) -> list[float]:
        return [task.solves(*each) for each in _replies(completions, answer, decoy)]

    result = arbor.train(
        MODEL,
        task.training,
        reward=[named, solved],
        reward_weights=[0.5, 0.5],
        validation=task.held_out,
        validation_weights=[0, 1],
        validate_every=steps,
        steps=steps,
        seed=seed,
        learning_rate={"default": None, "auto": "auto"}[rate] if rate.isalpha() else float(rate),
        max_completion_length=6,
        client=client,
    )
    state, path = client.get_run(result.job_id).status(), f"runs/{result.job_id}/steps"
    metrics = [step["metrics"] for step in client._request("GET", path)["data"]]
    return {
        "score": result.scores[max(result.scores)],
        "reward": fmean(each["reward"] for each in metrics if "reward" in each),
        "rollouts": rollouts - len(result.scores) * len(task.held_out),
        "last_rate": state.options["learning_rate"],
        "rollbacks": [each["step"] for each in state.changes if each["cause"] == "collapse"],
    }


def print_table(outcomes: list[dict[str, Any]]) -> None:
    by_setting = defaultdict[tuple[str, str], list[dict[str, Any]]](list)
    for each in outcomes:
        by_setting[each["task"], each["rate"]].append(each)
    print("| Task | Rate | Held-out score, by seed | Mean training reward | Rollouts | Rollbacks |")
    print("|---|---|---|---|---|---|")
    for (task, rate), runs in sorted(by_setting.items()):
        scores = ", ".join(f"{each['score']:.2f}" for each in sorted(runs, key=lambda each: each["seed"]))
        reward, rollouts = (fmean(each[name] for each in runs) for name in ("reward", "rollouts"))
        rollbacks = sum(len(each["rollbacks"]) for each in runs)
        print(f"| {task} | {rate} | {scores} | {reward:.2f} | {rollouts:.0f} | {rollbacks} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=TASKS)
    parser.add_argument("--rates", nargs="+", default=RATES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument(
        "--out", type=Path, default="steering.jsonl", help="runs in this file are not repeated"
    )
    arguments = parser.parse_args()
    arguments.out.touch()
    outcomes = [json.loads(line) for line in arguments.out.read_text().splitlines()]
    settings = [
        {"task": task, "rate": rate, "seed": seed, "steps": arguments.steps}
        for seed in arguments.seeds
        for rate in arguments.rates
        for task in arguments.tasks
    ]
    with tempfile.TemporaryDirectory() as storage:
        client = arbor.Client(arbor.init(storage_path=storage)["base_url"])
        try:
            for each in settings:
                if not any(each.items() <= done.items() for done in outcomes):
                    task = TASKS[each["task"]]()
                    outcomes.append(
                        each | outcome_of(client, task, each["rate"], each["seed"], each["steps"])
                    )
                    with arguments.out.open("a") as file:
                        print(json.dumps(outcomes[-1]), file=file)
        finally:
            arbor.shutdown()
    print_table(outcomes)


if __name__ == "__main__":
    main()
