"""The training process: one copy runs on each rank, under `accelerate launch`."""

from arbor.garbage import collect_rarely

# Here, since `__main__` imports torch before its first statement.
collect_rarely()
