"""The garbage collector's setting for Arbor's own processes."""

import gc


def collect_rarely() -> None:
    """With Python's default threshold, a third of the time spent importing transformers is collection."""
    gc.set_threshold(50_000, 10, 100)
