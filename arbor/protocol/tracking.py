"""Messages between the server and a run's W&B tracker process. The tracker asks, so it sets the pace."""

import shutil
import tempfile
from typing import Any

import zmq
import zmq.asyncio
from msgspec import Struct, msgpack

COLUMNS = ["step", "group", "prompt", "completion", "reward", "advantage"]


class Entry(Struct):
    step: int
    metrics: dict[str, float]
    # The rows of a training step's W&B table: step, group, prompt, completion, reward and advantage.
    completions: list[list[Any]]


class FeedEnd:
    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="arbor-")
        self.address = f"ipc://{self.folder}/feed"
        self._socket = zmq.asyncio.Context().socket(zmq.REP)
        self._socket.bind(self.address)

    async def request(self) -> int:
        """Wait for the tracker to ask for more, and return the last step that it has logged."""
        return msgpack.decode(await self._socket.recv(), type=int)

    async def reply(self, entry: Entry | None) -> None:
        """Send the tracker the next entry to log, or None to make it finish."""
        await self._socket.send(msgpack.encode(entry))

    def close(self) -> None:
        self._socket.context.destroy(linger=0)
        shutil.rmtree(self.folder, ignore_errors=True)


class TrackerEnd:
    def __init__(self, address: str) -> None:
        self._socket = zmq.Context().socket(zmq.REQ)
        self._socket.connect(address)

    def entry_after(self, step: int) -> Entry | None:
        self._socket.send(msgpack.encode(step))
        entry: Entry | None = msgpack.decode(self._socket.recv(), type=Entry | None)
        return entry
