"""Where a run is in its life on this server, and every way in which that can change.

The phase is not stored. A run's record says whether the run is live, and its phase says what it is doing.
"""

from enum import Enum, auto

from arbor.errors import ArborError
from arbor.processes.waiting import Changes


class Phase(Enum):
    # The run holds no devices, because nobody needs it.
    PARKED = auto()
    # The run holds no devices because of an error that may pass, such as a full disk or busy devices.
    BLOCKED = auto()
    # The run is looking up its base model, and asking for workers and a trainer.
    WAKING = auto()
    # The run has workers and a trainer, and is restoring its latest weights in them.
    LOADING = auto()
    SERVING = auto()
    # The run is idle but can still be sampled. It trains what is left and saves, before freeing its devices.
    DRAINING = auto()
    # The run is giving its workers and its trainer back.
    RELEASING = auto()
    # The server is stopping. The run stays live on disk, and the next server takes it up.
    STOPPED = auto()
    ENDED = auto()

    @property
    def is_parked(self) -> bool:
        return self in (Phase.PARKED, Phase.BLOCKED)

    @property
    def serves(self) -> bool:
        """Whether a run in this phase can be sampled, because its workers hold its current weights."""
        return self in (Phase.SERVING, Phase.DRAINING)

    @property
    def holds_devices(self) -> bool:
        return self is Phase.LOADING or self.serves


class Event(Enum):
    # A caller wants the run, or the run has stored work that is not yet trained.
    NEEDED = auto()
    GOT_DEVICES = auto()
    CAUGHT_UP = auto()
    # Nobody has used the run for a while, so it should give up its devices.
    IDLE = auto()
    # The run's training loop has returned, because the run is ready to give up its devices or has ended.
    DONE = auto()
    RELEASED = auto()
    FAILED = auto()
    SERVER_STOPS = auto()
    # The run has succeeded, failed or been cancelled, and has freed its devices.
    ENDED = auto()


_ANY_TIME = {Event.SERVER_STOPS: Phase.STOPPED, Event.ENDED: Phase.ENDED}
_WHILE_AWAKE = _ANY_TIME | {Event.FAILED: Phase.BLOCKED}

# The next phase for each phase and event. An event that a phase does not list changes nothing.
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
        # The run's latest failure. It outlasts the next try to start, so that every waiting caller sees it.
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
