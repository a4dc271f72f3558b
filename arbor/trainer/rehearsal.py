"""A pass over made-up tokens, which tests a model's optimised kernels and compiles them before training."""

from functools import partial
from itertools import pairwise

import numpy as np
import torch

from arbor.modeling.blocks import Branch
from arbor.modeling.fast_paths import PROBE_TOKENS
from arbor.modeling.model import LanguageModel
from arbor.modeling.tree_pass import TreePass
from arbor.trainer.checkpointing import recompute_layers
from arbor.trainer.scoring import LogitChunk

# The made-up input is a prompt and three replies of unequal lengths, which end at these token indices.
_PROMPT, _ENDS = 100, [300, 430, PROBE_TOKENS + 10]
_TOKENS = 3 + np.arange(_ENDS[-1]) % 29
_BRANCHES = [Branch(np.arange(_ENDS[0]), _ENDS[0])] + [
    Branch(np.r_[:_PROMPT, start:end], end - start) for start, end in pairwise(_ENDS)
]
# The most rows of logits to test. They fill a GPU, so the compiler makes one kernel rather than several.
_MOST_ROWS = 300


def rehearse(model: LanguageModel, trains: bool, logits_per_chunk: int) -> None:
    """Try the model's fast paths on made-up tokens. No parameter's gradient is changed."""
    recompute_layers(model, 1)  # All layers are checkpointed, so that this trial needs little memory.
    rows = min(_MOST_ROWS, max(2, logits_per_chunk // model.config.vocab_size))
    # The outer `no_grad` keeps a sharded model from expecting a backward pass.
    with model.fast_paths.proving(), torch.no_grad():
        for with_gradients in (True, False) if trains else (False,):
            model.run(partial(_forward, model, rows, with_gradients))


def _forward(model: LanguageModel, rows: int, with_gradients: bool) -> None:
    with torch.set_grad_enabled(with_gradients):
        states = model.tree_states(_TOKENS, TreePass(model.attention(_BRANCHES)))
        for mask in (None, b"\x7f" * model.config.vocab_size):
            chunk = LogitChunk(np.ones(rows), [mask] * rows, np.arange(rows), _TOKENS[:rows] % 7)
            chunk.score(model, states[:rows])
