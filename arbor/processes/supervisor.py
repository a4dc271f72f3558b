"""Starting a server's child processes, and keeping track of them and their logs."""

import asyncio
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from arbor.processes.logs import trim_logs
from arbor.processes.process import Process
from arbor.processes.sites import HERE, Site, Sites

_ENDED_REMEMBERED = 64
_COMPILED = "TORCHINDUCTOR_CACHE_DIR"


@dataclass(frozen=True)
class Assignment:
    """The model, runs and users that a child process has worked for, which decide who may read its log."""

    model: str
    # The ids of the runs that the process has worked for.
    runs: set[str] = field(default_factory=set)
    # The users whose data the process has seen: its runs' owners, and anyone who has sampled from it.
    users: set[str | None] = field(default_factory=set)

    def add_run(self, run_id: str, owner: str | None) -> None:
        self.runs.add(run_id)
        self.users.add(owner)

    def is_shared(self) -> bool:
        return len(self.users) > 1


class Supervisor:
    def __init__(self, logs: Path, compiled: Path, sites: Sites) -> None:
        self._logs, self.sites = logs, sites
        # Keep torch's compiled code in the storage, since a reboot or a new container empties the default.
        self._settings = {_COMPILED: os.getenv(_COMPILED) or str(compiled)}
        # All running child processes and the most recently ended ones, oldest first.
        self.children: dict[Process, Assignment] = {}

    def start(
        self,
        name: str,
        command: list[str],
        assignment: Assignment,
        env: Mapping[str, str] | None = None,
        grace: float = 2,
        owns: str = "",
        site: Site = HERE,
    ) -> Process:
        for process in [child for child in self.children if child.ended.done()][:-_ENDED_REMEMBERED]:
            del self.children[process]
        env = {**self._settings, **(env or {})}
        process = Process(name, command, self._logs, env, grace, owns, site, assignment.is_shared)
        self.children[process] = assignment
        return process

    async def trim_logs(self, limit: int) -> None:
        in_use = {child.log for child in self.children if not child.ended.done()}
        await asyncio.to_thread(trim_logs, self._logs, limit, in_use)
