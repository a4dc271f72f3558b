"""`arbor runs`. It only reads the storage, so it works beside a server or without one."""

import time
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from arbor.errors import InvalidInput, NotFound
from arbor.runs.kinds import decode_record
from arbor.store.database import read_records
from arbor.store.folders import Folders
from arbor.store.records import RunRecord
from arbor.store.storage import DATABASE_FILE


class StoredRuns:
    def __init__(self, storage: Path) -> None:
        if not (storage / DATABASE_FILE).exists():
            raise NotFound(f"no server has used the storage {storage}; name another with --storage")
        self.folders = Folders(storage)
        self._runs = list(map(decode_record, read_records(storage / DATABASE_FILE)))
        # Ids and paths are there to be copied, so no line is cut or wrapped.
        self._console = Console(markup=False, emoji=False, highlight=False, width=100_000)

    def find(self, text: str) -> RunRecord:
        exact = [run for run in self._runs if run.id == text or run.holds_name(text)]
        found = exact or [run for run in self._runs if text in run.id]
        if not found:
            raise NotFound(f"there is no run {text!r} in {self.folders.root}")
        if len(found) > 1:
            raise InvalidInput(
                f"{text!r} is in the ids of {len(found)} runs, such as {found[0].id} and {found[1].id}"
            )
        return found[0]

    def show_all(self) -> None:
        numbers = (Column(name, justify="right") for name in ("Step", "Reward", "Loss"))
        table = Table("Run", "Kind", "State", *numbers, "Created", "Model", box=None, pad_edge=False)
        for run in self._runs:
            last = (f"{run.metrics[name]:.4g}" if name in run.metrics else "" for name in ("reward", "loss"))
            table.add_row(
                run.id, run.public_kind, run.state, _progress(run), *last, _when(run.created_at), run.model
            )
        self._console.print(table if self._runs else f"There are no runs in {self.folders.root}")

    def show(self, text: str) -> None:
        run = self.find(text)
        facts: dict[str, list[str]] = {
            "Run": [run.id],
            "Kind": [run.public_kind],
            "State": [run.state],
            "Owner": [run.owner] if run.owner else [],
            "Model": [run.model],
            "Created": [_when(run.created_at)],
            "Ended": [_when(run.ended_at)] if run.ended_at else [],
            "Step": [_progress(run)],
            **{label: [fact] for label, fact in run.facts.items()},
            "Error": (run.error or "").splitlines(),
            "Warnings": run.public_warnings,
            "Last step": [f"{name} {value:.4g}" for name, value in sorted(run.metrics.items())],
            "Checkpoints": [
                f"{name}, step {saved.step}: {self.folders.checkpoint(run.id, name)}"
                for name, saved in run.listed_checkpoints.items()
            ],
        }
        for label, lines in facts.items():
            for index, line in enumerate(lines):
                self._console.print(f"{'' if index else label:13}{line}")


def _progress(run: RunRecord) -> str:
    return f"{run.policy_version}/{run.step}" if run.policy_version < run.step else str(run.step)


def _when(moment: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(moment))
