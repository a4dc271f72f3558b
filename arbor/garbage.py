"""The garbage collector's setting for Arbor's own processes."""

import gc


def collect_rarely() -> None:
    """At Python's own threshold, collecting takes a third of the time that importing transformers does."""
    gc.set_threshold(50_000, 10, 100)
