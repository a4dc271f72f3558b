"""Starting inference workers, and preparing the files that they load."""

import asyncio
import secrets
from pathlib import Path

import aiohttp

from arbor.config.server import Timeouts
from arbor.processes.devices import Layout
from arbor.processes.sites import HostAndPort, Site
from arbor.processes.supervisor import Assignment, Supervisor
from arbor.sampling.workers.pool_spec import PoolSpec
from arbor.sampling.workers.worker import Worker
from arbor.store.adapters import check_adapter
from arbor.store.folders import Folders, discard


class Launcher:
    def __init__(self, layout: Layout, timeouts: Timeouts, folders: Folders, supervisor: Supervisor) -> None:
        self.layout, self.timeouts = layout, timeouts
        self.worker_sites = supervisor.sites.workers
        self._folders, self._supervisor = folders, supervisor
        # For each adapter's name, the folder where the engine may have put a converted copy of it.
        self._copies: dict[str, Path] = {}
        # Without a key, a worker would answer any web page that finds its port.
        self._key = secrets.token_hex(16)
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None),
            read_bufsize=2**24,
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"Content-Type": "application/json", "Authorization": f"Bearer {self._key}"},
        )

    def worker(self, spec: PoolSpec, site: Site, assignment: Assignment, address: HostAndPort) -> Worker:
        host, port = address
        command = spec.engine.command(
            spec.model.folder.path, spec.plan, address, self._key, self._folders.scratch()
        )
        process = self._supervisor.start("worker", command.words, assignment, command.environment, site=site)
        return Worker(process, f"http://{host}:{port}", self._http, self.timeouts)

    async def adapter_folder(self, name: str, folder: Path, spec: PoolSpec) -> Path:
        """Check an adapter, and return the folder for workers to load it from, perhaps a converted copy."""
        adapter = await asyncio.to_thread(check_adapter, folder, spec.model.shapes)
        copy = self._copies[name] = self._folders.scratch()
        return await asyncio.to_thread(spec.engine.readable_folder, adapter, spec.model.shapes, copy)

    async def forget_adapter(self, name: str) -> None:
        if copy := self._copies.pop(name, None):
            await discard(copy)

    async def close(self) -> None:
        await self._http.close()
