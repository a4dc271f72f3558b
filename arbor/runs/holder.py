"""A run's holder: the one client whose heartbeats it expects. If they stop, the run is interrupted."""

import asyncio
import math
import time

from arbor.errors import InUse
from arbor.runs.journal import Journal

# Arbor's client sends a heartbeat every second. After this long without one, another may take the run.
_HANDOVER_SECONDS = 4
# After this long without a heartbeat, the run is interrupted. Tinker's SDK sends one every ten seconds.
SILENCE_SECONDS = 30
_POLL_SECONDS = 0.05


class Holder:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        # The client whose heartbeats count. After a server restart, it is the first client to send one.
        self._client: str | None = None
        self._beaten_at, self._beats = -math.inf, 0
        self._claiming = asyncio.Lock()
        self._silence: asyncio.TimerHandle | None = None
        if journal.record.is_held and not journal.record.client_error:
            self._beaten_at = time.monotonic()
            self._expect_a_beat()

    async def claim(self, client: str | None) -> None:
        """Give the run to `client` (None: to nobody). Raises if its present client still sends heartbeats."""
        async with self._claiming:
            beats = self._beats
            while (
                self._client not in (None, client) and time.monotonic() < self._beaten_at + _HANDOVER_SECONDS
            ):
                if self._beats > beats:
                    raise self._in_use()
                await asyncio.sleep(_POLL_SECONDS)
            self._client = None
            if client:
                self.beat(client)
            else:
                self.release(None, None)

    def require(self, client: str | None) -> None:
        """Refuses a client that has lost the run to another, for instance while it was suspended."""
        if client and self._client not in (None, client):
            raise self._in_use()

    def is_alive(self, client: str) -> bool:
        """Whether the client still holds the run, and has sent a heartbeat lately."""
        return self._client in (None, client) and time.monotonic() < self._beaten_at + SILENCE_SECONDS

    def beat(self, client: str) -> None:
        self.require(client)
        self._client, self._beaten_at, self._beats = client, time.monotonic(), self._beats + 1
        self.note_work(is_held=True)

    def note_work(self, is_held: bool = False) -> None:
        """Count posted work as a heartbeat, since a run is not interrupted while any process posts to it."""
        if is_held or self._journal.record.is_held:
            self._journal.set_holding(True, None)
            self._expect_a_beat()

    def release(self, client: str | None, error: str | None) -> None:
        """The holder lets the run go. `error` is what stopped its script, if anything did."""
        if self._client in (None, client):
            self._client, self._beaten_at = None, -math.inf
            self.close()
            self._journal.set_holding(error is not None, error)

    def close(self) -> None:
        if self._silence:
            self._silence.cancel()

    def _expect_a_beat(self) -> None:
        self.close()
        self._silence = asyncio.get_running_loop().call_later(
            SILENCE_SECONDS, self._journal.set_holding, True, "it was killed, or has lost its connection"
        )

    def _in_use(self) -> InUse:
        record = self._journal.record
        return InUse(
            f"the run {record.name or record.id!r} is in use by another script; "
            "stop that one, or choose another name"
        )
