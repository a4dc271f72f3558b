"""What `arbor promote` and `arbor rollback` share."""

from contextlib import AbstractContextManager
from pathlib import Path

from arbor.cli.flags import read_server
from arbor.client.client import Client
from arbor.client.own_server import connected
from arbor.protocol.aliases import AliasState


def client_of(url: str | None, config: Path | None, storage: Path | None) -> AbstractContextManager[Client]:
    """A client of the server at `url`, or else of the one that uses the storage, or else of a new one."""
    server = read_server(url, config, storage)
    if not url:
        from arbor.config.loading import load_config
        from arbor.store.storage import server_url

        if running := server_url(load_config(config, storage).storage_path):
            return Client(running)
    return connected(**server)


def in_words(alias: AliasState) -> str:
    before = f" A rollback would serve version {alias.previous_version}." if alias.previous_version else ""
    return f"{alias.name} serves version {alias.version}, from {alias.model}.{before}"
