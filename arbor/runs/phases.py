"""Where a run is in its life on this server, and every way in which that can change.

The phase is not stored. The record's `state` says whether a run is live, and its phase what it is doing.
"""

from enum import Enum, auto

from arbor.errors import ArborError
from arbor.processes.waiting import Changes


class Phase(Enum):
    # Holds no devices, and nobody needs it.
    PARKED = auto()
    # Parked by an error, such as a full disk or busy devices. Users see it as parked, with that error.
    BLOCKED = auto()
    # Finding its model, and asking for workers and a trainer.
    WAKING = auto()
    # Has those, and brings them up to its record.
    LOADING = auto()
    SERVING = auto()
    # Still serving, but unused: it trains its closed steps and saves, in order to park.
    DRAINING = auto()
    # Giving its workers and trainer back.
    RELEASING = auto()
    # The server is stopping. The run stays live on disk, for the next server.
    STOPPED = auto()
    ENDED = auto()

    @property
    def is_parked(self) -> bool:
        return self in (Phase.PARKED, Phase.BLOCKED)

    @property
    def serves(self) -> bool:
        """Whether the workers hold the record's policy version."""
        return self in (Phase.SERVING, Phase.DRAINING)

    @property
    def holds_devices(self) -> bool:
        return self is Phase.LOADING or self.serves


class Event(Enum):
    # A caller, or work in the record, needs the run.
    NEEDED = auto()
    GOT_DEVICES = auto()
    CAUGHT_UP = auto()
    # Nobody has used the run for a while.
    IDLE = auto()
    # The learner has stopped working: nothing is left to do, or the run has ended.
    DONE = auto()
    RELEASED = auto()
    FAILED = auto()
    SERVER_STOPS = auto()
    # The record has its last state.
    ENDED = auto()


_ANY_TIME = {Event.SERVER_STOPS: Phase.STOPPED, Event.ENDED: Phase.ENDED}
_WHILE_AWAKE = _ANY_TIME | {Event.FAILED: Phase.BLOCKED}

# An event that a phase does not list leaves the phase as it is.
TRANSITIONS: dict[Phase, dict[Event, Phase]] = {
    Phase.PARKED: _ANY_TIME | {Event.NEEDED: Phase.WAKING},
    Phase.BLOCKED: _ANY_TIME | {Event.NEEDED: Phase.WAKING},
    Phase.WAKING: _WHILE_AWAKE | {Event.GOT_DEVICES: Phase.LOADING},
    Phase.LOADING: _WHILE_AWAKE | {Event.CAUGHT_UP: Phase.SERVING, Event.DONE: Phase.RELEASING},
    Phase.SERVING: _WHILE_AWAKE | {Event.IDLE: Phase.DRAINING, Event.DONE: Phase.RELEASING},
    Phase.DRAINING: _WHILE_AWAKE | {Event.NEEDED: Phase.SERVING, Event.DONE: Phase.RELEASING},
    Phase.RELEASING: _WHILE_AWAKE | {Event.NEEDED: Phase.WAKING, Event.RELEASED: Phase.PARKED},
    Phase.STOPPED: {},
    Phase.ENDED: {},
}


class Lifecycle:
    def __init__(self, changes: Changes) -> None:
        self.phase = Phase.PARKED
        # Kept after the run has woken again, so that every caller who waited through the failure is told.
        self.last_error: ArborError | None = None
        self._changes = changes

    @property
    def blocked_by(self) -> ArborError | None:
        return self.last_error if self.phase is Phase.BLOCKED else None

    def on(self, event: Event) -> None:
        if phase := TRANSITIONS[self.phase].get(event):
            self.phase = phase
            self._changes.notify()

    def fail(self, error: ArborError) -> None:
        self.last_error = error
        self.on(Event.FAILED)
