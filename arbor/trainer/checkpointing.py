"""Gradient checkpointing, for as many layers as memory asks.

transformers' own switch takes all layers or none, and works only in training mode, which turns dropout on.
"""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint

from arbor.modeling.model import LanguageModel
from arbor.modeling.tree_pass import current_pass


def recompute_layers(model: LanguageModel, share: float) -> None:
    """Checkpoint this share of the model's layers: the backward pass computes their activations again."""
    # The first layers are chosen: by the time backward recomputes them, later layers' activations are freed.
    for number, layer in enumerate(model.layers):
        vars(layer).pop("forward", None)
        if number < share * len(model.layers):
            vars(layer)["forward"] = partial(_checkpointed, layer.forward)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    tree = current_pass.get()
    resumed = tree.resumption() if tree else nullcontext

    def run(*args: Any) -> Any:
        with resumed():
            return forward(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)
