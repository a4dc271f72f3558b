"""`arbor export --rollouts`: through the running server, or from the disk if none runs."""

import asyncio
from contextlib import closing
from pathlib import Path

from arbor.cli.stored_runs import StoredRuns
from arbor.client.bodies import write_new_file
from arbor.client.client import Client
from arbor.config.server import ServerConfig
from arbor.runs.grpo.logs import log_of_run
from arbor.runs.kinds import decode_record
from arbor.sampling.models.catalog import Catalog
from arbor.store.presence import server_url
from arbor.store.records import RunRecord
from arbor.store.storage import Storage


def export_rollouts(name: str, file: Path, config: ServerConfig) -> int:
    """Returns the number of lines."""
    run = StoredRuns(config.storage_path).find(name)
    if url := server_url(config.storage_path):
        with Client(url) as client:
            return client.get_run(run.id).export_rollouts(file)
    with closing(Storage(config.storage_path, config.limits, decode_record, config.database_path)) as storage:
        return write_new_file(file, asyncio.run(_log_in(storage, run)))


async def _log_in(storage: Storage, run: RunRecord) -> bytes:
    chat = await Catalog(storage.database, storage.folders, None).chat_of(run)
    return b"".join([lines async for lines in log_of_run(storage.database.groups, run.id, chat)])
