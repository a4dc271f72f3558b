"""The proof at load: a model takes trees only if a small one gives what its own forward pass gives."""

import logging
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from arbor.errors import InvalidInput
from arbor.modeling.attention import TreeAttention
from arbor.modeling.blocks import Branch
from arbor.modeling.mixers import TREE_ATTENTION, wrap_kernels
from arbor.modeling.recurrence import Handover, TreeRecurrence
from arbor.modeling.tensors import send
from arbor.modeling.tree_pass import TreePass

if TYPE_CHECKING:
    from arbor.modeling.model import LanguageModel

log = logging.getLogger(__name__)

_PROBE = list(range(20, 28))
# The same tokens after another sequence, and with a side branch in their middle.
_TREE_TOKENS = [9, 10, 11, 12, *_PROBE[:3], 5, 6, 7, 8, *_PROBE[3:]]
_PATH = [4, 5, 6, *range(11, 16)]
_BRANCHES = [Branch(np.arange(4), 4), Branch(np.arange(4, 11), 7), Branch(np.array(_PATH), 5)]

# Others, such as chunked or sparse attention, differ from these only beyond the probe's length.
_KNOWN_LAYERS = {"full_attention", "sliding_attention", "linear_attention", "conv", "hybrid", "mlp", "moe"}


@torch.no_grad()
def switch_to_trees(model: "LanguageModel") -> bool:
    """Returns whether it did. Refuses a model whose logits Arbor would get wrong either way."""
    module = model.module
    has_known_kernels = wrap_kernels(type(module).__module__)
    expected = module(input_ids=send([_PROBE], model.device), use_cache=False).logits[0]
    if model.dtype == torch.float16 and not expected.isfinite().all():
        raise InvalidInput("this model overflows in float16; set dtype: float32, or for one run bf16: false")
    if not _agree(model, model.row_states(_PROBE), expected):
        raise InvalidInput(
            f"{model.config.model_type} models compute their logits in a way that Arbor cannot"
        )
    # If another ending changes the first tokens' logits, the model would be trained with the answer in view.
    if not _agree(model, model.row_states(_PROBE[:2] + _TREE_TOKENS[:6])[:2], expected[:2]):
        raise InvalidInput("this is no causal language model: its tokens attend to later ones")
    if (
        not (has_known_kernels or module.is_backend_compatible())
        or not set(model.layer_types) <= _KNOWN_LAYERS
        # These rotary frequencies follow the longest sequence of the row.
        or "longrope" in str(getattr(model.config, "rope_parameters", None))
    ):
        return False

    native = module.config._attn_implementation
    module.set_attn_implementation(TREE_ATTENTION)
    try:
        fault = _fault_of_trees(model, expected)
    except Exception as error:
        fault = str(error) or repr(error)
    if fault:
        log.warning("Prefixes will not be shared for this model: %s", fault)
        module.set_attn_implementation(native)
    return not fault


@torch.enable_grad()
def _fault_of_trees(model: "LanguageModel", expected: Tensor) -> str | None:
    embedded: list[Tensor] = []
    handed_on: dict[int, Tensor] = {}
    # A state that is wanted before the last token makes that token a step of its own, as in decoding.
    handover = Handover((), handed_on.__getitem__, _PATH[-2:], handed_on.__setitem__)
    tree = TreePass(TreeAttention(_BRANCHES), recurrence=TreeRecurrence(_BRANCHES, handover))
    with model.module.get_input_embeddings().register_forward_hook(
        lambda _, __, output: embedded.append(output.requires_grad_())
    ):
        states = model.tree_states(_TREE_TOKENS, tree)[_PATH]
    if not _agree(model, states.detach(), expected):
        return "a tree changes its logits"
    model.recurrent = bool(handed_on)
    # Rounding can hide a small leak between branches. A gradient that should be zero cannot.
    (influence,) = torch.autograd.grad(states.float().sum(), embedded[0])
    if not set(influence[0].nan_to_num().any(-1).nonzero()[:, 0].tolist()) <= set(_PATH):
        return "it mixes tokens in a way of its own"
    return None


def _agree(model: "LanguageModel", states: Tensor, expected: Tensor) -> bool:
    bound = 1e-3 if model.dtype == torch.float32 else 1e-1
    return bool((model.logits(states) - expected).norm() <= bound * expected.float().norm())
