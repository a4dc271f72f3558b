"""Reading runs straight from the storage folder's database, whether or not a server is running."""

from pathlib import Path
from typing import Any

import msgspec

from arbor.errors import InvalidInput, NotFound
from arbor.protocol.evaluations import Evaluation
from arbor.runs.description import described
from arbor.runs.kinds import decode_record
from arbor.store.database import records_in
from arbor.store.evaluation_table import evaluations_in
from arbor.store.folders import Folders, size_on_disk
from arbor.store.overview import copy_of_runs
from arbor.store.presence import is_in_use
from arbor.store.records import RunRecord
from arbor.store.storage import DATABASE_FILE


class StoredRuns:
    def __init__(self, storage: Path) -> None:
        self.folders = Folders(storage)
        if not (file := storage / DATABASE_FILE).exists():
            raise NotFound(f"no server has used the storage {storage}; name another with --storage")
        self._copy = copy_of_runs(file)
        self._has_server = is_in_use(storage)
        self.records = list(map(decode_record, records_in(self._copy)))

    def find(self, text: str) -> RunRecord:
        exact = [run for run in self.records if run.id == text or run.holds_name(text)]
        # A run that has freed its name is still listed under it.
        found = exact or [run for run in self.records if text in run.id or text == run.name]
        if not found:
            raise NotFound(f"there is no run {text!r} in {self.folders.root}")
        if len(found) > 1:
            raise InvalidInput(
                f"{text!r} is in the ids of {len(found)} runs, such as {found[0].id} and {found[1].id}"
            )
        return found[0]

    def state(self, run: RunRecord) -> dict[str, Any]:
        state = vars(described(run, self.folders, size_on_disk(self.folders.run(run.id))))
        if state["state"] == "running" and not self._has_server:
            state["state"] = "interrupted" if run.is_held else "parked"
        return state

    def state_with_evaluations(self, run: RunRecord) -> dict[str, Any]:
        return self.state(run) | {"evaluations": msgspec.to_builtins(self.evaluations(run))}

    def evaluations(self, run: RunRecord) -> list[Evaluation]:
        return evaluations_in(self._copy, run.id)
