"""Arbor: a server for online reinforcement learning of language models.

The names imported below are the whole Python interface. Everything else in the package is private.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from arbor.client import Client, Receipt, Run, RunState, Sample
    from arbor.client.dspy import ArborGRPO as ArborGRPO
    from arbor.client.dspy import ArborProvider as ArborProvider
    from arbor.errors import ArborError
    from arbor.processes.embedded import init, shutdown

# Without the two that need DSPy, which is an extra.
__all__ = ["ArborError", "Client", "Receipt", "Run", "RunState", "Sample", "init", "shutdown"]

_HOMES = {"ArborError": "errors", "init": "processes.embedded", "shutdown": "processes.embedded"}
_HOMES |= dict.fromkeys(["ArborGRPO", "ArborProvider"], "client.dspy")


def __getattr__(name: str) -> object:
    # Lazy, because every child process imports this package and needs none of these.
    if name not in __all__ and name not in _HOMES:
        raise AttributeError(f"module 'arbor' has no attribute {name!r}")
    return getattr(importlib.import_module(f"arbor.{_HOMES.get(name, 'client')}"), name)
