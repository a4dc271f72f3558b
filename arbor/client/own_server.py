"""The server that `arbor.train` and `arbor.evaluate` start when they are given no client."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from arbor.client.client import Client
from arbor.errors import InvalidInput, needing_the_server

OptionalPath = str | os.PathLike[str] | None


@contextmanager
def connected(
    client: Client | None, storage_path: OptionalPath, config_path: OptionalPath
) -> Iterator[Client]:
    """The user's client, or one for an embedded server, which then lives until the script ends."""
    paths = {"storage_path": storage_path, "config_path": config_path}
    settings: dict[str, Any] = {name: path for name, path in paths.items() if path}
    if not isinstance(client, Client | None):
        raise InvalidInput(f"client must be an arbor.Client, not {type(client).__name__}")
    if client and settings:
        raise InvalidInput("storage_path and config_path are for a server of Arbor's own, not for a client")
    if client:
        yield client
        return
    with needing_the_server("working without a client"):
        from arbor.processes import embedded
    earlier = embedded.running()
    try:
        server = earlier if earlier and not settings else embedded.init(**settings)
        with Client(server["base_url"]) as own:
            yield own
    except KeyboardInterrupt:
        if not earlier:
            embedded.begin_shutdown()
        raise
