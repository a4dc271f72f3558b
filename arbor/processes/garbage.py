"""The garbage collector's settings for Arbor's own processes."""

import gc


def begin_imports() -> None:
    """Nearly turn garbage collection off, since it otherwise takes a third of transformers' import time."""
    gc.set_threshold(2_000_000)


def end_imports(young_objects: int = 50_000) -> None:
    """Resume garbage collection, but exempt all that was imported, which would slow each full collection."""
    gc.freeze()
    gc.set_threshold(young_objects, 10, 100)
