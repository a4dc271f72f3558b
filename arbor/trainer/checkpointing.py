"""Gradient checkpointing, for as many layers as memory asks.

transformers' own switch takes all layers or none, and works only in training mode, which turns dropout on.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from arbor.modeling.model import LanguageModel
from arbor.modeling.tree_pass import under_way


def keep_activations(model: LanguageModel, share: float) -> None:
    """This share of the layers keeps its activations. The others compute them again when going backward."""
    layers = [layer for layer in model.module.modules() if isinstance(layer, GradientCheckpointingLayer)]
    # The last layers keep theirs, since they are freed before the first layer is computed again.
    for number, layer in enumerate(reversed(layers)):
        vars(layer).pop("forward", None)
        if number >= math.floor(share * len(layers)):
            vars(layer)["forward"] = partial(_checkpointed, layer.forward)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    tree = under_way.get()
    resumed = tree.from_here() if tree else nullcontext

    def run(*args: Any) -> Any:
        with resumed():
            return forward(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False)
