"""The garbage collector's settings for Arbor's own processes."""

import gc


def begin_imports() -> None:
    """With Python's default threshold, a third of the time spent importing transformers is collection."""
    gc.set_threshold(2_000_000)


def end_imports() -> None:
    """Without the freeze, each full collection would walk all imported modules while others wait."""
    gc.freeze()
    gc.set_threshold(50_000, 10, 100)
