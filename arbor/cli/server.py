"""Putting a server together, and taking it down."""

import asyncio
import ipaddress
import logging
import resource
import signal
import socket
import sys

import uvicorn
import uvloop

from arbor.api.app import create_app
from arbor.api.services import Services
from arbor.config.server import ServerConfig
from arbor.errors import InvalidInput
from arbor.processes.devices import Layout, detect_hardware, plan_layout
from arbor.runs.registry import Runs
from arbor.sampling.engines import Launcher
from arbor.sampling.policies import Policies
from arbor.sampling.pools import Pools
from arbor.sampling.sampler import Sampler
from arbor.store.storage import Storage

log = logging.getLogger(__name__)


def run_server(config: ServerConfig, host: str, port: int) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("arbor").setLevel(logging.INFO)
    # Every sample in flight is a socket. Children inherit the limit.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if sys.platform == "linux" else 10240
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, wanted) if hard > 0 else wanted), hard))
    listener = _listen(host, port, config)
    storage = Storage(config.storage_path)
    try:
        layout = plan_layout(config, detect_hardware())
        uvloop.run(_serve(config, layout, storage, listener))
    finally:
        storage.close()


def _listen(host: str, port: int, config: ServerConfig) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if not ipaddress.ip_address(address[0]).is_loopback and not config.allow_unauthenticated:
            raise InvalidInput(
                f"on {host}, anyone who can reach this machine could use the server; "
                "set allow_unauthenticated: true in the config file if that is meant"
            )
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise InvalidInput(f"cannot listen on {host}:{port}: {error.strerror}") from None


async def _serve(config: ServerConfig, layout: Layout, storage: Storage, listener: socket.socket) -> None:
    policies = Policies(Pools(Launcher(config.inference, layout, storage.folders)), storage, layout)
    runs = Runs(config, storage, policies, layout)
    app = create_app(Services(config, storage, policies, Sampler(policies, storage.database), runs))
    settings = uvicorn.Config(
        app, log_config=None, access_log=False, timeout_keep_alive=600, timeout_graceful_shutdown=2
    )
    # Once it has stopped, uvicorn raises the signal again, which must not cut the clean-up short.
    server = uvicorn.Server(settings)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)

    host, port = listener.getsockname()[:2]
    host = f"[{host}]" if ":" in host else host
    log.info(
        "Computing on %s in %s with the %s engine, storing in %s",
        layout.device,
        layout.dtype,
        layout.engine,
        config.storage_path,
    )
    log.info("Listening on http://%s:%d/v1/", host, port)
    try:
        await server.serve([listener])
    finally:
        await asyncio.gather(runs.close(), policies.close())
