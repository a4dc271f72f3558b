"""Stands in for SGLang's compiled CPU kernels, which are not on PyPI.

SGLang imports some at start-up. Plain generation calls none, and a call fails loudly.
"""

from functools import partial


def _missing(name: str, *args: object, **kwargs: object) -> None:
    raise NotImplementedError(f"the kernel {name} is not installed")


def __getattr__(name: str) -> object:
    if name.endswith("_cpu"):
        return partial(_missing, name)
    raise AttributeError(name)
