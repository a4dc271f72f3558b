"""Watching a server from outside: Weights & Biases, Prometheus, and the list of processes."""
