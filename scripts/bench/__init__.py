"""Arbor against stock TRL, on the same work. `python -m scripts.bench --help` lists the parts."""
