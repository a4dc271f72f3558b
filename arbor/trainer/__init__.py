"""The training process: one copy runs on each rank."""

from arbor.processes.garbage import begin_imports

# This file runs before `__main__` imports torch, which is when the setting matters most.
begin_imports()
