"""Starting the child processes for sampling: inference workers, and the router that spreads their load."""

import asyncio
import secrets
from pathlib import Path

import aiohttp

from arbor.config.basics import WORKER_KEY_VARIABLE
from arbor.config.server import Timeouts
from arbor.processes.devices import Layout
from arbor.processes.sites import LOOPBACK, HostAndPort, Site, free_port, python
from arbor.processes.supervisor import Assignment, Supervisor
from arbor.sampling.workers.pool_spec import PoolSpec
from arbor.sampling.workers.router import Router
from arbor.sampling.workers.service import REPLY_SECONDS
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
        # Without a key, SGLang and its router would answer any web page that finds their ports.
        # The router passes its caller's key on to the workers, so they all have the same.
        self._key = secrets.token_hex(16)
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None),
            read_bufsize=2**24,
        )

    def worker(self, spec: PoolSpec, site: Site, assignment: Assignment, address: HostAndPort) -> Worker:
        host, port = address
        command = spec.engine.command(
            spec.model.folder.path, spec.plan, address, self._key, self._folders.scratch()
        )
        process = self._supervisor.start("worker", command.words, assignment, command.environment, site=site)
        return Worker(process, f"http://{host}:{port}", self._http, self._key, self.timeouts)

    async def adapter_folder(self, name: str, folder: Path, spec: PoolSpec) -> Path:
        """Check an adapter, and return the folder for workers to load it from, perhaps a converted copy."""
        adapter = await asyncio.to_thread(check_adapter, folder, spec.model.shapes)
        copy = self._copies[name] = self._folders.scratch()
        return await asyncio.to_thread(spec.engine.readable_folder, adapter, spec.model.shapes, copy)

    async def forget_adapter(self, name: str) -> None:
        if copy := self._copies.pop(name, None):
            await discard(copy)

    def router(self, assignment: Assignment, address: HostAndPort) -> Router:
        host, port = address
        # Use round robin, since the router's cache-aware policy would send a light load all to one worker.
        flags = ["--host", host, "--port", str(port), "--policy", "round_robin", "--log-level", "warn"]
        # The router's Prometheus endpoint cannot be turned off, so keep it on loopback, not every interface.
        flags += ["--prometheus-host", LOOPBACK, "--prometheus-port", str(free_port())]
        # The router's own retries and health checks are off, since the pool tracks its workers and retries.
        flags += ["--disable-retries", "--disable-circuit-breaker", "--disable-health-check"]
        flags += ["--request-timeout-secs", str(REPLY_SECONDS)]
        command = python("arbor.sampling.workers.router_main", *flags)
        process = self._supervisor.start(
            "router", command, assignment, {WORKER_KEY_VARIABLE: self._key}, grace=0
        )
        return Router(process, f"http://{host}:{port}", self._http, self._key, self.timeouts)

    async def close(self) -> None:
        await self._http.close()
