"""The training process: one copy runs on each rank, under `accelerate launch`."""
