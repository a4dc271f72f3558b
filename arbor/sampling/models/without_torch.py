"""Importing transformers without torch, which would double the server's start and its memory.

The server only reads configs, tokenizers and templates.
"""

import importlib
import os
import sys
from typing import Any


def import_transformers() -> None:
    """transformers looks for torch once, so afterwards it cannot load a model's weights in this process."""
    if "torch" in sys.modules:
        return
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would warn that torch is missing.
    modules: dict[str, Any] = sys.modules
    modules["torch"] = None
    try:
        importlib.import_module("transformers.models.auto.tokenization_auto")
    finally:
        del modules["torch"]
