"""Watching a server from outside: Weights & Biases, Prometheus, traces, and the list of processes."""
