"""Arbor: a server for online reinforcement learning of language models.

The names imported below are the whole Python interface. Everything else in the package is private.
"""

import importlib
from typing import TYPE_CHECKING

from arbor.errors import ArborError, needing_the_server

if TYPE_CHECKING:
    from arbor.client import AsyncClient, AsyncRun, Client, Feedback, Receipt, Run, RunState, Sample, ToolCall
    from arbor.client.dspy import ArborGRPO as ArborGRPO
    from arbor.client.dspy import ArborProvider as ArborProvider
    from arbor.client.judge import Judge
    from arbor.client.rollouts.episodes import Episode
    from arbor.client.training.train import TrainingResult, train
    from arbor.processes.embedded import init, shutdown

# Without the two that need DSPy, which is an extra.
__all__ = [
    "ArborError",
    "AsyncClient",
    "AsyncRun",
    "Client",
    "Episode",
    "Feedback",
    "Judge",
    "Receipt",
    "Run",
    "RunState",
    "Sample",
    "ToolCall",
    "TrainingResult",
    "init",
    "shutdown",
    "train",
]

_HOMES = {"init": "processes.embedded", "shutdown": "processes.embedded"}
_HOMES |= dict.fromkeys(["ArborGRPO", "ArborProvider"], "client.dspy")
_HOMES |= dict.fromkeys(["train", "TrainingResult"], "client.training.train")
_HOMES |= {"Episode": "client.rollouts.episodes", "Judge": "client.judge"}


def __getattr__(name: str) -> object:
    # Lazy, because every child process imports this package and needs none of these.
    if name not in __all__ and name not in _HOMES:
        raise AttributeError(f"module 'arbor' has no attribute {name!r}")
    with needing_the_server(f"arbor.{name}"):
        return getattr(importlib.import_module(f"arbor.{_HOMES.get(name, 'client')}"), name)
