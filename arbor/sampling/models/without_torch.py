"""Importing transformers without torch, which would double the server's start and its memory.

The server only reads configs, tokenizers and templates.
"""

import importlib
import os
import sys
from typing import Any


def import_transformers() -> None:
    """Import transformers with torch hidden. transformers then cannot load weights in this process."""
    if "torch" in sys.modules:
        return
    # transformers would otherwise warn that torch is missing.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
    modules: dict[str, Any] = sys.modules
    modules["torch"] = None
    try:
        importlib.import_module("transformers.models.auto.tokenization_auto")
    finally:
        del modules["torch"]
