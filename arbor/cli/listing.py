"""`arbor runs`: prints a table of the stored runs, or the details of one run."""

import json
import re
import time
from pathlib import Path
from typing import Any
from zlib import crc32

from rich.cells import cell_len
from rich.filesize import decimal

from arbor.cli.stored_runs import StoredRuns
from arbor.store.records import RunRecord
from arbor.store.tinker_paths import TinkerPath

State = dict[str, Any]

_SHOWN_CHARACTERS = 60
_NUMBERS = "Step", "Reward", "Loss", "Best", "Disk"


def show_runs(storage: Path, wanted: str | None, as_json: bool) -> None:
    stored = StoredRuns(storage)
    if as_json:
        whole = stored.state_with_evaluations
        print(
            json.dumps(whole(stored.find(wanted)) if wanted else list(map(whole, stored.records)), indent=2)
        )
    elif wanted:
        for label, lines in _facts(run := stored.find(wanted), stored.state_with_evaluations(run)).items():
            for index, line in enumerate(filter(None, lines)):
                print(_harmless(f"{'' if index else label:14}{line}"))
    else:
        states = list(map(stored.state, stored.records))
        print(_aligned(_table(states)) if states else f"There are no runs in {storage}")


def _harmless(text: str) -> str:
    """Names and errors are users' text, whose control characters a terminal would obey."""
    controls = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]"
    return re.sub(controls, "\N{REPLACEMENT CHARACTER}", text.expandtabs())


def _aligned(rows: list[list[str]]) -> str:
    """Ids and paths are there to be copied, so no line is cut or wrapped."""
    rows = [list(map(_harmless, row)) for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(cell: str, heading: str, width: int) -> str:
        padding = " " * (width - cell_len(cell))
        return padding + cell if heading in _NUMBERS else cell + padding

    return "\n".join("  ".join(map(padded, row, rows[0], widths)).rstrip() for row in rows)


def _loop_options(state: State) -> dict[str, Any]:
    """The client's settings. The digests of how it scores are cut short, as they only tell runs apart."""
    options: dict[str, Any] = dict(state["loop_options"])
    for name, label in (("measure", "validation_setup"), ("reward_code", "reward_code")):
        if digest := options.pop(name, None):
            options[label] = f"#{crc32(str(digest).encode()) % 2**16:04x}"
    return options


def _table(states: list[State]) -> list[list[str]]:
    rows = [["Run", "Kind", "State", *_NUMBERS, "Created", "Name", "Model", "Options that differ"]]
    options = [_flat(state["options"] | _loop_options(state)) for state in states]
    # Each kind of run has its own defaults, so options are compared only among runs of one kind.
    values = [
        ((state["kind"], name), value)
        for state, own in zip(states, options, strict=True)
        for name, value in own.items()
    ]
    last = dict(values)
    # The option `suffix` is not shown as a difference, since it is part of the run's id.
    differing = {key for key, value in values if value != last[key] and key[1] != "suffix"}
    for state, own in zip(states, options, strict=True):
        metrics, best = state["metrics"], state["best_evaluation"]
        rows.append(
            [
                state["job_id"],
                state["kind"],
                state["state"],
                _progress(state),
                *(f"{metrics[name]:.6g}" if name in metrics else "" for name in ("reward", "loss")),
                f"{best['value']:.6g}" if best else "",
                decimal(state["disk_bytes"]),
                _when(state["created_at"]),
                state["name"] or "",
                state["base_model"],
                " ".join(
                    f"{name}={_text(value)}"
                    for name, value in own.items()
                    if (state["kind"], name) in differing
                ),
            ]
        )
    return rows


def _facts(run: RunRecord, state: State) -> dict[str, list[Any]]:
    parent, groups = state["parent"], state["groups"]
    return {
        "Run": [run.id],
        "Name": [run.name],
        "Kind": [state["kind"]],
        "State": [state["state"]],
        "Owner": [run.owner],
        "Model": [run.model],
        "Started from": [
            f"the checkpoint {parent['checkpoint']} of run {parent['job_id']}, at step {parent['step']}"
            if parent
            else state["started_from"]
        ],
        "Created": [_when(run.created_at)],
        "Ended": [run.ended_at and f"{_when(run.ended_at)}, because {run.end_reason}"],
        "Step": [_progress(state)],
        "Groups": [
            groups["accepted"] and "{trained} trained, {skipped} skipped, {queued} queued".format(**groups)
        ],
        "Disk": [decimal(state["disk_bytes"])],
        "Error": (state["error"] or "").splitlines(),
        "Warnings": state["warnings"],
        "Verdict": run.verdict.text.splitlines() if run.verdict else [],
        "Changes": [f"step {each.step}: {each.text}" for each in run.changes],
        "Loop": [f"{name} {_text(value)}" for name, value in _loop_options(state).items() if value],
        "Options": [_option(name, value, state) for name, value in _flat(state["options"]).items()],
        "Last step": [f"{name} {value:.6g}" for name, value in sorted(run.metrics.items())],
        "Evaluations": [
            f"step {each['policy_version']}: " + ", ".join(f"{k} {v:.6g}" for k, v in each["metrics"].items())
            for each in state["evaluations"]
        ],
        "Checkpoints": [
            f"{name}, step {run.checkpoints[name].step}: "
            + str(TinkerPath.of(run.id, name) if run.has_tinker_paths else folder)
            for name, folder in state["checkpoints"].items()
        ],
    }


def _option(name: str, value: object, state: State) -> str:
    sources = state["option_sources"]
    source = sources.get(name, sources.get("lora_config"))
    return f"{name} {_text(value)}" + ("" if source == "default" else f"  (from the {source})")


def _flat(options: dict[str, Any]) -> dict[str, Any]:
    adapter = options.get("lora_config") or {}
    own = {name: value for name, value in options.items() if name != "lora_config"}
    return own | {"lora_config.r" if name == "r" else name: value for name, value in adapter.items()}


def _text(value: object) -> str:
    """An option's value as `arbor train --option` takes it. A long value, such as a template, is cut."""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    text = (
        value
        if isinstance(value, str) and value.isprintable() and value
        else json.dumps(value, separators=(",", ":"))
    )
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


def _progress(state: State) -> str:
    return "/".join(map(str, dict.fromkeys([state["policy_version"], state["step"]])))


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))
