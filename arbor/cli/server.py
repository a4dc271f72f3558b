"""`arbor serve`: taking a port, a storage and devices, and serving on them until told to stop."""

import ipaddress
import logging
import signal
import socket
from contextlib import closing

import uvloop

from arbor.api.app import http_server
from arbor.api.services import Services
from arbor.cli.assembly import assembled
from arbor.cli.logs import configure_logging, take_over_libraries_logs
from arbor.config.server import ServerConfig
from arbor.errors import InvalidInput
from arbor.monitoring.otlp import exporting_spans
from arbor.processes.devices import Layout, require_ray
from arbor.processes.forking import ThisMachine
from arbor.processes.garbage import end_imports
from arbor.processes.sites import Sites
from arbor.runs.kinds import decode_record
from arbor.sampling.models.without_torch import import_transformers
from arbor.sampling.workers.engines import engines_for
from arbor.store.storage import Storage

log = logging.getLogger(__name__)

_CLEAN_UP_SECONDS = 8
# About what a thousand requests hold. Below this, each burst would set off collections that find nothing.
_OBJECTS_OF_REQUESTS = 300_000


def run_server(config: ServerConfig, host: str, port: int, machine: ThisMachine) -> None:
    if config.ray:
        machine.close()
    configure_logging()
    listener = _listen(host, port, config)
    config.share_hub_cache()
    with closing(Storage(config.storage_path, config.limits, decode_record, config.database_path)) as storage:
        import_transformers()  # This slow import is done now, so that no request waits for it.
        layout, sites = _take_cluster(config, storage) if config.ray else machine.take_devices(config)
        take_over_libraries_logs()
        with exporting_spans():
            uvloop.run(_serve(config, layout, sites, storage, listener, host))


def _take_cluster(config: ServerConfig, storage: Storage) -> tuple[Layout, Sites]:
    require_ray()
    from arbor.processes.cluster import reserve

    return reserve(config, storage.folders.scratch())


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
    engines = engines_for(config.inference, layout)
    log.info(
        "Computing on %s in %s with the %s engine, storing in %s",
        layout.device,
        layout.dtype,
        engines[0].name,
        config.storage_path,
    )
    async with assembled(config, layout, engines, sites, storage) as services:
        try:
            storage.announce(_url_of(listener))
            await _answer_requests(services, listener, host)
        finally:
            # The alarm kills the server if something, such as a download, holds up its exit.
            signal.alarm(_CLEAN_UP_SECONDS)


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


async def _answer_requests(services: Services, listener: socket.socket, host: str) -> None:
    server = http_server(services, host)
    # uvicorn raises the signal again after it has stopped. This handler keeps that from killing the clean-up.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)

    log.info("Listening on %s/v1/, with the dashboard at %s/", *[_url_of(listener)] * 2)
    end_imports(_OBJECTS_OF_REQUESTS)
    await server.serve([listener])
