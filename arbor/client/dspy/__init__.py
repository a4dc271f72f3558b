"""Arbor as DSPy's backend."""

import importlib.util

if importlib.util.find_spec("dspy") is None:
    raise ImportError("ArborGRPO and ArborProvider need DSPy: install Arbor with its extra `dspy`")

from arbor.client.dspy.optimizer import ArborGRPO
from arbor.client.dspy.provider import ArborProvider

__all__ = ["ArborGRPO", "ArborProvider"]
