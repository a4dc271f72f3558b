"""How workers and routers are started. What drives them does not know which engine is in use."""

import os
import secrets
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

import aiohttp

from arbor.config.server import DType, ServerConfig
from arbor.processes.devices import Layout
from arbor.processes.memory import ADAPTER_SLOTS, MIN_ADAPTER_SLOT_RANK, Share
from arbor.processes.sites import LOOPBACK, HostAndPort, Site, free_port, python
from arbor.processes.supervisor import Purpose, Supervisor
from arbor.sampling.models import Model
from arbor.sampling.router import Router
from arbor.sampling.service import REPLY_SECONDS
from arbor.sampling.worker import Worker
from arbor.store.folders import Folders

_ANY_RANK = 2**31


@dataclass(frozen=True)
class PoolSpec:
    """What is needed of a pool, or what one offers."""

    model: Model
    dtype: DType
    # The highest rank of an adapter; 0 for none.
    adapter_rank: int = 0
    # Whether its user will replace the weights.
    exclusive: bool = False
    share: Share = field(default_factory=Share)

    def shares_model_with(self, other: "PoolSpec") -> bool:
        return (self.model, self.dtype) == (other.model, other.dtype) and not (
            self.exclusive or other.exclusive
        )

    def suits(self, need: "PoolSpec") -> bool:
        return (
            self.shares_model_with(need)
            and self.adapter_rank >= need.adapter_rank
            and self.share.suits(need.share)
        )


class Launcher:
    def __init__(
        self, settings: ServerConfig, layout: Layout, folders: Folders, supervisor: Supervisor
    ) -> None:
        self.layout, self.timeouts = layout, settings.timeouts
        self.worker_sites = supervisor.sites.workers
        self._config = config = settings.inference
        self._folders, self._supervisor = folders, supervisor
        # SGLang and its router answer any web page that finds their ports. The router passes
        # its caller's key on, so they all have one.
        self._key = secrets.token_hex(16)
        self._sglang = layout.engine == "sglang"
        self.needs_router = self._sglang or len(layout.workers) > 1
        # Outside this mode SGLang ignores a seed, or dies of it.
        self.takes_seeds = not self._sglang or "--enable-deterministic-inference" in [
            *(config.command or []),
            *config.args,
        ]
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=None),
            read_bufsize=2**24,
        )

    def offer(self, need: PoolSpec) -> PoolSpec:
        """The pool to start for this need. SGLang's highest rank is fixed, so it gets some slack."""
        if not self._sglang:
            return replace(need, adapter_rank=_ANY_RANK)
        return replace(need, adapter_rank=need.adapter_rank and max(need.adapter_rank, MIN_ADAPTER_SLOT_RANK))

    def worker(self, spec: PoolSpec, site: Site, purpose: Purpose, address: HostAndPort) -> Worker:
        host, port = address
        flags = ["--model-path", str(spec.model.folder.path), "--dtype", spec.dtype]
        flags += ["--host", host, "--port", str(port), "--api-key", self._key]
        if limit := min(filter(None, (self._config.max_total_tokens, spec.share.cache_tokens)), default=None):
            flags += ["--max-total-tokens", str(limit)]
        if self._sglang:
            command = [*self._sglang_command(spec), *flags, "--admin-api-key", self._key]
            environment = self._sglang_environment(command[0])
        else:
            command, environment = python("arbor.worker", "--device", self.layout.device, *flags), {}
        process = self._supervisor.start("worker", command, purpose, environment, site=site)
        return Worker(process, f"http://{host}:{port}", self._http, self._key, self.timeouts)

    def _sglang_command(self, spec: PoolSpec) -> list[str]:
        program, *words = self._config.command or python("sglang.launch_server")
        words += ["--tp-size", str(self._config.tensor_parallel), "--log-level", "warning"]
        words += ["--incremental-streaming-output"]
        if self.layout.shares_devices:
            words += ["--sleep-on-idle"]
        if spec.adapter_rank:
            words += [
                "--enable-lora",
                "--max-lora-rank",
                str(spec.adapter_rank),
                "--lora-target-modules",
                "all",
            ]
            words += ["--max-loras-per-batch", str(ADAPTER_SLOTS)]
        if spec.share.releases and self.layout.device == "cuda":
            words += ["--enable-memory-saver"]
        # The last of a repeated flag wins: the user's over these, and Arbor's address over the user's.
        return [os.path.expanduser(program), *words, *self._config.args]  # noqa: PTH111

    def _sglang_environment(self, program: str) -> dict[str, str]:
        programs = Path(shutil.which(program) or program).parent
        return {
            # It compiles kernels with the ninja of its environment, which may not be activated.
            "PATH": f"{programs}{os.pathsep}{os.getenv('PATH', os.defpath)}",
            "SGLANG_HOST_IP": LOOPBACK,
            # torch's TCP store would listen on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{self._folders.scratch()}",
            # Otherwise /health generates a token, which an idle or released worker must not.
            "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
            # Longer than its clients', so that it never closes a connection that one is about to use.
            "SGLANG_TIMEOUT_KEEP_ALIVE": "600",
        }

    def router(self, purpose: Purpose, address: HostAndPort) -> Router:
        host, port = address
        flags = ["--host", host, "--port", str(port), "--policy", "round_robin", "--log-level", "warn"]
        flags += ["--prometheus-host", LOOPBACK, "--prometheus-port", str(free_port())]
        # The pool knows which workers are up, and retries by itself.
        flags += ["--disable-retries", "--disable-circuit-breaker", "--disable-health-check"]
        flags += ["--request-timeout-secs", str(REPLY_SECONDS), "--api-key", self._key]
        command = python("sglang_router.launch_router", *flags)
        process = self._supervisor.start("router", command, purpose, grace=0)
        return Router(process, f"http://{host}:{port}", self._http, self._key, self.timeouts)

    async def close(self) -> None:
        await self._http.close()
