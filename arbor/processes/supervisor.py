"""All of a server's children."""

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
    """What a child process works for."""

    model: str
    # The ids of the runs that it has worked for.
    runs: set[str] = field(default_factory=set)
    # Their owners, and whoever else has sampled from it.
    users: set[str | None] = field(default_factory=set)

    def add_run(self, run_id: str, owner: str | None) -> None:
        self.runs.add(run_id)
        self.users.add(owner)

    def is_shared(self) -> bool:
        return len(self.users) > 1


class Supervisor:
    def __init__(self, logs: Path, compiled: Path, sites: Sites) -> None:
        self._logs, self.sites = logs, sites
        # torch would keep compiled code in the temporary folder, which a reboot or a new container empties.
        self._settings = {_COMPILED: os.getenv(_COMPILED) or str(compiled)}
        # Those that live and the latest that have ended, oldest first.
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
