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
    # Texts are tokenised one at a time, so the tokenizer's own threads would only spin.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    modules: dict[str, Any] = sys.modules
    modules["torch"] = None
    try:
        importlib.import_module("transformers.models.auto.tokenization_auto")
    finally:
        del modules["torch"]
