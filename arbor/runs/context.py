"""The server's shared objects that every run works with."""

from collections.abc import Callable
from dataclasses import dataclass

from arbor.config.run import RunOptions
from arbor.config.server import Limits
from arbor.runs.helpers import HelperKeeper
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
    # The least time between two saves of the state that a run recovers from after a crash.
    save_seconds: float
    # Whether new full weights may reach the inference workers through shared memory, instead of the disk.
    publishes_in_memory: bool
    database: Database
    folders: Folders
    catalog: Catalog
    planner: Planner
    policies: Policies
    trainers: Trainers
    teachers: Teachers
    helpers: HelperKeeper
    # Called whenever a run has acquired its devices, so that monitoring can follow the run.
    on_wake: Callable[[Journal, Lifecycle, RunOptions, Model], None]
