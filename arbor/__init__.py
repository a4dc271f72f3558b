"""Arbor: a server for online reinforcement learning of language models.

The names imported below are the whole Python interface. Everything else in the package is private.
"""

import importlib
from typing import TYPE_CHECKING

from arbor.errors import ArborError, needing_the_server

if TYPE_CHECKING:
    from arbor.client.client import AsyncClient as AsyncClient, Client as Client
    from arbor.client.dspy import ArborGRPO as ArborGRPO, ArborProvider as ArborProvider
    from arbor.client.evaluation.evaluate import evaluate as evaluate
    from arbor.client.evaluation.report import Report as Report
    from arbor.client.judge import Judge as Judge
    from arbor.client.rollouts.episodes import Episode as Episode
    from arbor.client.run import AsyncRun as AsyncRun, Run as Run
    from arbor.client.samples import Sample as Sample, ToolCall as ToolCall
    from arbor.client.training.train import TrainingResult as TrainingResult, train as train
    from arbor.processes.embedded import init as init, shutdown as shutdown
    from arbor.protocol.aliases import AliasState as AliasState
    from arbor.protocol.feedback import Feedback as Feedback, Receipt as Receipt
    from arbor.protocol.run_state import RunState as RunState

_NAMES_BY_MODULE = {
    "client.client": ["AsyncClient", "Client"],
    "client.dspy": ["ArborGRPO", "ArborProvider"],
    "client.evaluation.evaluate": ["evaluate"],
    "client.evaluation.report": ["Report"],
    "client.judge": ["Judge"],
    "client.rollouts.episodes": ["Episode"],
    "client.run": ["AsyncRun", "Run"],
    "client.samples": ["Sample", "ToolCall"],
    "client.training.train": ["TrainingResult", "train"],
    "processes.embedded": ["init", "shutdown"],
    "protocol.aliases": ["AliasState"],
    "protocol.feedback": ["Feedback", "Receipt"],
    "protocol.run_state": ["RunState"],
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
# `from arbor import *` leaves out the names that need DSPy, which is an extra.
__all__ = ["ArborError", *(name for name, module in _MODULES.items() if module != "client.dspy")]


def __getattr__(name: str) -> object:
    # Names are imported on first use, because child processes import this package and need none of them.
    if name not in _MODULES:
        raise AttributeError(f"module 'arbor' has no attribute {name!r}")
    with needing_the_server(f"arbor.{name}"):
        return getattr(importlib.import_module(f"arbor.{_MODULES[name]}"), name)
