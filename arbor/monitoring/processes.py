"""The server's child processes, as far as a user may see them."""

from dataclasses import dataclass

from arbor.processes.supervisor import Supervisor
from arbor.sampling.models.catalog import Catalog

_LOG_LINES = 20


@dataclass(frozen=True)
class ProcessInfo:
    name: str
    state: str
    model: str
    job_ids: list[str]
    started_at: float
    log: str
    # The end of the process's log. None if it has also worked for other users, whose data the log may hold.
    last_lines: list[str] | None


@dataclass(frozen=True)
class ProcessList:
    supervisor: Supervisor
    catalog: Catalog

    def visible_to(self, user: str | None, run_id: str | None = None) -> list[ProcessInfo]:
        """The processes that have worked for the user's runs, or for the run `run_id`, newest first."""
        found = []
        for process, assignment in reversed(self.supervisor.children.items()):
            runs = sorted(each for each in assignment.runs if self.catalog.run(each, user))
            is_listed = (run_id in runs) if run_id else (runs or user is None)
            if not is_listed:
                continue
            is_own = user is None or assignment.users == {user}
            lines = process.tail().splitlines()[-_LOG_LINES:] if is_own else None
            info = ProcessInfo(
                process.name,
                process.state,
                assignment.model,
                runs,
                process.started_at,
                str(process.log),
                lines,
            )
            found.append(info)
        return found
