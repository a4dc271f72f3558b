"""The parts of a server that its runs work with. A run hands each of its own parts the ones it needs."""

from collections.abc import Callable
from dataclasses import dataclass

from arbor.config.run import RunOptions
from arbor.config.server import Limits
from arbor.runs.journal import Journal
from arbor.runs.phases import Lifecycle
from arbor.runs.planning.planner import Planner
from arbor.runs.teachers import Teachers
from arbor.runs.trainers import Trainers
from arbor.sampling.models.catalog import Catalog
from arbor.sampling.models.model import Model
from arbor.sampling.policies import Policies
from arbor.store.database import Database
from arbor.store.folders import Folders


@dataclass(frozen=True)
class RunContext:
    limits: Limits
    # The least time between two saves of a run's state.
    save_seconds: float
    # Whether the trainer and the workers all see this machine's shared memory.
    publishes_in_memory: bool
    database: Database
    folders: Folders
    catalog: Catalog
    planner: Planner
    policies: Policies
    trainers: Trainers
    teachers: Teachers
    # Told of each run that has got its devices, so that monitoring can follow it.
    on_wake: Callable[[Journal, Lifecycle, RunOptions, Model], None]
