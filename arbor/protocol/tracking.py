"""Messages between the server and a run's W&B tracker process. The tracker asks, so it sets the pace."""

import shutil
import tempfile
from typing import Any

import zmq
import zmq.asyncio
from msgspec import Struct, json

COLUMNS = ["step", "group", "prompt", "completion", "reward", "advantage"]
# The x-axis of every curve. W&B's own step cannot go back, as it would have to for a late evaluation.
AXIS = "policy_version"


class Progress(Struct, frozen=True):
    """How much of a run W&B has. It is stored by field name in W&B's summary, for the run's next tracker."""

    step: int = 0
    # The `created_at` of the newest evaluation. Replacing an evaluation, or adding to it, renews that time.
    evaluated_at: float = 0
    # The number of the run's `changes`.
    changes: int = 0


class Entry(Struct):
    # How much of the run W&B has once this entry is logged.
    progress: Progress
    # The whole of the run's current config, and of what Arbor puts in the summary.
    config: dict[str, Any] = {}
    summary: dict[str, Any] = {}
    # New points of the curves, each with its place on `AXIS`.
    points: list[dict[str, Any]] = []
    # The rows of the W&B table of the training step `progress.step`, in the order of `COLUMNS`.
    completions: list[list[Any]] = []


class FeedEnd:
    def __init__(self) -> None:
        self.folder = tempfile.mkdtemp(prefix="arbor-")
        self.address = f"ipc://{self.folder}/feed"
        self._socket = zmq.asyncio.Context().socket(zmq.REP)
        self._socket.bind(self.address)

    async def request(self) -> Progress:
        """Wait for the tracker to ask for more, and return how much it has logged."""
        return json.decode(await self._socket.recv(), type=Progress)

    async def reply(self, entry: Entry | None) -> None:
        """Send the tracker the next entry to log, or None to make it finish."""
        await self._socket.send(json.encode(entry))

    def close(self) -> None:
        self._socket.context.destroy(linger=0)
        shutil.rmtree(self.folder, ignore_errors=True)


class TrackerEnd:
    def __init__(self, address: str) -> None:
        self._socket = zmq.Context().socket(zmq.REQ)
        self._socket.connect(address)

    def entry_after(self, progress: Progress) -> Entry | None:
        self._socket.send(json.encode(progress))
        entry: Entry | None = json.decode(self._socket.recv(), type=Entry | None)
        return entry
