"""Putting a server together, and taking it down."""

import asyncio
import ipaddress
import logging
import resource
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import uvicorn
import uvloop

from arbor.api.app import create_app
from arbor.api.services import Services
from arbor.cli.logs import configure_logging, take_over_libraries_logs
from arbor.config.server import ServerConfig
from arbor.errors import InvalidInput
from arbor.garbage import collect_rarely
from arbor.processes.devices import Layout, detect_hardware, plan_layout, require_ray
from arbor.processes.sites import Sites
from arbor.processes.supervisor import Supervisor
from arbor.runs.children import Children
from arbor.runs.facilities import Facilities
from arbor.runs.housekeeping import Housekeeping
from arbor.runs.registry import Runs
from arbor.runs.trackers import Trackers
from arbor.runs.trainer import Trainers
from arbor.sampling.catalog import Catalog
from arbor.sampling.engines import Launcher
from arbor.sampling.models import import_readers
from arbor.sampling.policies import Policies
from arbor.sampling.pools import Pools
from arbor.sampling.sampler import Sampler
from arbor.store.storage import Storage

log = logging.getLogger(__name__)

_CLEAN_UP_SECONDS = 8


def run_server(config: ServerConfig, host: str, port: int) -> None:
    collect_rarely()
    configure_logging()
    # Every sample in flight is a socket. Children inherit the limit.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if sys.platform == "linux" else 10240
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, wanted) if hard > 0 else wanted), hard))
    listener = _listen(host, port, config)
    storage = Storage(config.storage_path, config.limits, config.database_path)
    try:
        config.share_hub_cache()
        layout, sites = _take_devices(config, storage)
        take_over_libraries_logs()
        uvloop.run(_serve(config, layout, sites, storage, listener, host))
    finally:
        storage.close()


def _take_devices(config: ServerConfig, storage: Storage) -> tuple[Layout, Sites]:
    if config.ray:
        require_ray()
        from arbor.processes.cluster import reserve

        import_readers()
        return reserve(config, storage.folders.scratch())
    with ThreadPoolExecutor() as threads:
        hardware = threads.submit(detect_hardware)
        import_readers()
    layout = plan_layout(config, hardware.result())
    return layout, layout.local_sites()


def _listen(host: str, port: int, config: ServerConfig) -> socket.socket:
    try:
        family, _, _, _, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        if not (
            ipaddress.ip_address(address[0]).is_loopback or config.api_keys or config.allow_unauthenticated
        ):
            raise InvalidInput(
                f"on {host}, anyone who can reach this machine could use the server; "
                "set api_keys in the config file, or allow_unauthenticated: true if that is meant"
            )
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        raise InvalidInput(f"cannot listen on {host}:{port}: {error.strerror}") from None


async def _serve(
    config: ServerConfig, layout: Layout, sites: Sites, storage: Storage, listener: socket.socket, host: str
) -> None:
    catalog = Catalog(storage, config.models)
    supervisor = Supervisor(storage.folders.logs, sites)
    launcher = Launcher(config, layout, storage.folders, supervisor)
    policies = Policies(Pools(launcher, config.limits.models), layout)
    trainers = Trainers(config, layout, storage.folders, supervisor)
    trackers = Trackers(storage, supervisor, config.timeouts)
    shared = Facilities(config, layout, storage, catalog, policies, trainers, trackers)
    runs = Runs(shared)
    housekeeping = Housekeeping(runs, shared)
    sampler = Sampler(runs.source, config.limits.waiting_requests)
    app = create_app(Services(config, storage, catalog, sampler, runs, Children(supervisor, catalog)), host)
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
    log.info("Listening on %s/v1/, with the dashboard at %s/", *[f"http://{host}:{port}"] * 2)
    try:
        await server.serve([listener])
    finally:
        # If anything holds the exit up, such as a download, this ends it. The guards then end the children.
        signal.alarm(_CLEAN_UP_SECONDS)
        housekeeping.stop()
        # In this order, or runs would take the end of their workers for a failure.
        await runs.close()
        await asyncio.gather(policies.close(), trackers.close())
