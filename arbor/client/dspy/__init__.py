"""The DSPy integration: a provider and a GRPO optimizer that train a DSPy program's LM on an Arbor server."""

import importlib.util

if importlib.util.find_spec("dspy") is None:
    raise ImportError("ArborGRPO and ArborProvider need DSPy: install Arbor with its extra `dspy`")

from arbor.client.dspy.optimizer import ArborGRPO
from arbor.client.dspy.provider import ArborProvider

__all__ = ["ArborGRPO", "ArborProvider"]
