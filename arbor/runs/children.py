"""The server's child processes, as far as a user may see them."""

from dataclasses import dataclass

from arbor.processes.supervisor import Supervisor
from arbor.sampling.catalog import Catalog

_LOG_LINES = 20


@dataclass(frozen=True)
class Child:
    name: str
    state: str
    model: str
    job_ids: list[str]
    started_at: float
    log: str
    # None if it has also worked for other users.
    last_lines: list[str] | None


@dataclass(frozen=True)
class Children:
    supervisor: Supervisor
    catalog: Catalog

    def of(self, user: str | None, run_id: str | None = None) -> list[Child]:
        """Newest first."""
        found = []
        for process, purpose in reversed(self.supervisor.children.items()):
            runs = sorted(each for each in purpose.runs if user is None or self.catalog.run(each, user))
            if (run_id in runs) if run_id else (runs or user is None):
                lines = process.tail().splitlines()[-_LOG_LINES:] if len(runs) == len(purpose.runs) else None
                found.append(
                    Child(
                        process.name,
                        process.state,
                        purpose.model,
                        runs,
                        process.started_at,
                        str(process.log),
                        lines,
                    )
                )
        return found
