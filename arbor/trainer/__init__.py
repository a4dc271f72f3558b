"""The training process: one copy runs on each rank."""

from arbor.processes.garbage import begin_imports

# Garbage collection slows imports down, so it is made rare here, before `__main__` imports torch.
begin_imports()
