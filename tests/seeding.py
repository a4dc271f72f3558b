"""Storages with more runs, steps and turns than a test has time to train."""

import json
import math
import random
import sqlite3
from contextlib import closing

from tests import tiny
from tests.servers import ok

TOOLS = [{"type": "function", "function": {"name": "search", "parameters": {"properties": {"query": {}}}}}]
THOUGHT, QUERY = "I should look this up.", {"query": "trains to Oslo"}


def copies_of(server, run, count, steps=0):
    """Adds runs like this ended one, each with another `beta`, and so many steps. Returns their ids."""
    chance, ids = random.Random(0), []
    with closing(sqlite3.connect(server.storage / "arbor.db")) as database, database:
        (stored,) = database.execute("SELECT record FROM runs WHERE id = ?", [run.job_id]).fetchone()
        record, first = json.loads(stored), database.execute("SELECT count(*) FROM runs").fetchone()[0]
        for number in range(first, first + count):
            ids.append(run_id := f"grpo-copy-{number:012}")
            changes = {"id": run_id, "name": None, "step": steps, "policy_version": steps}
            changes |= {"options": record["options"] | {"beta": number / 1000}}
            database.execute(
                "INSERT INTO runs (id, record) VALUES (?, ?)", [run_id, json.dumps(record | changes)]
            )
            # The files are real, so that their sizes take as long to measure as a real run's.
            for file in (source := server.storage / "runs" / run.job_id).rglob("*"):
                if file.is_file() and "payloads" not in file.parts:
                    (link := source.with_name(run_id) / file.relative_to(source)).parent.mkdir(
                        parents=True, exist_ok=True
                    )
                    link.hardlink_to(file)
            for step in range(1, steps + 1):
                metrics = {
                    name: value * chance.uniform(0.5, 1.5) for name, value in record["metrics"].items()
                }
                metrics["reward"] = 900 if step == 5000 else math.sin(step / 500 + number - first)
                database.execute(
                    "INSERT INTO steps VALUES (?, ?, ?, 0)", (run_id, step, json.dumps(metrics).encode())
                )
    return ids


def make_agent_model(folder):
    """Under Qwen 3's template, it thinks and then calls a tool."""
    call = f"<tool_call>\n{json.dumps({'name': 'search', 'arguments': QUERY})}\n</tool_call>"
    return tiny.make_scripted_model(
        folder, [[f"<think>\n{THOUGHT}\n</think>\n\n"], [call]], tiny.trl_template("qwen3"), context=2**15
    )


def play_agent(server, run, episode, turns):
    messages = [{"role": "system", "content": "Use the tools."}, {"role": "user", "content": "Plan my trip."}]
    for turn in range(1, turns + 1):
        body = {"model": run.model, "messages": messages, "tools": TOOLS}
        reply = ok(server.http.post("chat/completions", json=body, headers={"X-Arbor-Episode": episode}))
        messages.append(message := reply["choices"][0]["message"])
        result = f"Result {turn} of {episode}"
        messages.append({"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": result})
