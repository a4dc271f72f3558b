"""A server that belongs to a script or notebook, and ends with it."""

import atexit
import concurrent.futures
import os
import re
import sys
import time
from pathlib import Path
from typing import TypedDict

from arbor.config.loading import load_config
from arbor.errors import DeadlineExceeded, InvalidInput
from arbor.processes.process import Process
from arbor.processes.sites import python

_START_SECONDS = 600
_STOP_SECONDS = 10
_POLL_SECONDS = 0.02


class ServerInfo(TypedDict):
    host: str
    port: int
    base_url: str
    storage_path: str
    config_path: str | None


_running: tuple[list[str], Process, ServerInfo] | None = None


def init(
    host: str = "127.0.0.1",
    port: int | None = None,
    storage_path: str | os.PathLike[str] | None = None,
    auto_config: bool = True,
    silent: bool = False,
    *,
    config_path: str | os.PathLike[str] | None = None,
) -> ServerInfo:
    """Start a server, on a free port unless one is given. Calling it again returns the same server.

    `auto_config` is ignored. It is accepted for code that was written for the package arbor-ai.
    """
    global _running
    config_file = None if config_path is None else Path(config_path).expanduser().resolve()
    storage = load_config(config_file, None if storage_path is None else Path(storage_path)).storage_path
    command = python(
        "arbor.cli", "serve", "--host", host, "--port", str(port or 0), "--storage", str(storage)
    )
    command += ["--arbor-config", str(config_file)] if config_file else []
    if _running and running():
        if _running[0] != command:
            raise InvalidInput("a server with other settings is running; call arbor.shutdown() first")
        return _running[2]

    storage.mkdir(mode=0o700, parents=True, exist_ok=True)
    server = Process("server", command, storage / "logs", grace=_STOP_SECONDS)
    try:
        base_url, port = _wait_until_listening(server)
    except BaseException:
        server.terminate()
        raise
    info = ServerInfo(
        host=host,
        port=port,
        base_url=base_url,
        storage_path=str(storage),
        config_path=str(config_file) if config_file else None,
    )
    _running = command, server, info
    if not silent:
        print(
            f"Arbor is serving at {base_url}, with its dashboard at {base_url.removesuffix('v1/')}"
            f" and its log in {server.log}",
            file=sys.stderr,
        )
    return info


def running() -> ServerInfo | None:
    return _running[2] if _running and not _running[1].ended.done() else None


def _wait_until_listening(server: Process) -> tuple[str, int]:
    """The URL and port of a starting server, read from its log, since the server picks its own port."""
    deadline = time.monotonic() + _START_SECONDS
    while time.monotonic() < deadline:
        if concurrent.futures.wait([server.ended], _POLL_SECONDS).done:
            raise server.ended.result()
        if found := re.search(
            r"Listening on (http://\S+?:(\d+)/v1/)", server.log.read_text(errors="replace")
        ):
            return found[1], int(found[2])
    raise DeadlineExceeded(f"the server did not start within {_START_SECONDS} s. {server.log_excerpt()}")


@atexit.register
def shutdown() -> None:
    """Stop the server that `init` started, and everything that it started."""
    if server := begin_shutdown():
        server.ended.result()


def begin_shutdown() -> Process | None:
    """Tell the embedded server to stop, without waiting for it."""
    global _running
    server, _running = _running[1] if _running else None, None
    if server:
        server.terminate()
    return server
