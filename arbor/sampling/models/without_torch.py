"""Importing the little that the server needs of transformers and trl, without the torch that they bring.

The server only reads configs, tokenizers and templates. torch would double its start and its memory.
"""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def import_transformers() -> None:
    """transformers looks for torch once, so afterwards it cannot load a model's weights in this process."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # It would warn that torch is missing.
    with _in_place_of(["torch"], None):
        importlib.import_module("transformers.models.auto.tokenization_auto")


def import_trl_templates() -> Any:
    """The module imports torch and datasets for functions that Arbor does not call."""
    from unittest.mock import MagicMock

    with _in_place_of(["torch", "trl.data_utils"], MagicMock()):
        return importlib.import_module("trl.chat_template_utils")


@contextmanager
def _in_place_of(modules: list[str], placeholder: Any) -> Iterator[None]:
    """Importing these modules gives the placeholder, or with None fails. Not so if torch is loaded anyway."""
    replaced = [] if "torch" in sys.modules else modules
    sys.modules.update(dict.fromkeys(replaced, placeholder))
    try:
        yield
    finally:
        for name in replaced:
            del sys.modules[name]
