"""Checks at load that a model computes a small tree of tokens as its own forward pass computes a sequence."""

import logging

import numpy as np
import torch
from torch import Tensor

from arbor.errors import InvalidInput
from arbor.modeling.attention import TreeAttention
from arbor.modeling.blocks import Branch
from arbor.modeling.mixers import TREE_ATTENTION, wrap_kernels
from arbor.modeling.network import Network
from arbor.modeling.recurrence import Handover, TreeRecurrence
from arbor.modeling.tensors import send
from arbor.modeling.tree_pass import TreePass

log = logging.getLogger(__name__)

_PROBE = list(range(20, 28))
# A flattened prefix tree for testing: an unrelated sequence, then `_PROBE` with a side branch inside it.
_TREE_TOKENS = [9, 10, 11, 12, *_PROBE[:3], 5, 6, 7, 8, *_PROBE[3:]]
_PATH = [4, 5, 6, *range(11, 16)]
_BRANCHES = [Branch(np.arange(4), 4), Branch(np.arange(4, 11), 7), Branch(np.array(_PATH), 5)]

# Layer types known to work on prefix trees. A short test would miss faults in others, like chunked attention.
_KNOWN_LAYERS = {"full_attention", "sliding_attention", "linear_attention", "conv", "hybrid", "mlp", "moe"}


@torch.no_grad()
def switch_to_trees(model: Network, proven: tuple[bool, bool] | None = None) -> tuple[bool, bool]:
    """Switch to prefix-tree attention if it passes a test. Returns (switched, has recurrent layers).

    `proven` is what this returned in another process, for the same weights on the same device.
    """
    module = model.module
    has_known_kernels = wrap_kernels(type(module).__module__)
    if proven:
        if proven[0]:
            module.set_attn_implementation(TREE_ATTENTION)
        return proven
    expected = module(input_ids=send([_PROBE], model.device), use_cache=False).logits[0]
    if model.dtype == torch.float16 and not expected.isfinite().all():
        raise InvalidInput("this model overflows in float16; set dtype: float32, or for one run bf16: false")
    obstacle = None
    if (
        (has_known_kernels or module.is_backend_compatible())
        and set(model.layer_types) <= _KNOWN_LAYERS
        # LongRoPE picks its frequencies by the row's longest sequence, so branches would affect each other.
        and "longrope" not in str(getattr(model.config, "rope_parameters", None))
    ):
        native = module.config._attn_implementation
        module.set_attn_implementation(TREE_ATTENTION)
        try:
            return True, _try_a_tree(model, expected)
        except Exception as error:
            obstacle = str(error) or repr(error)
            module.set_attn_implementation(native)
    _require_usable(model, expected)
    if obstacle:
        log.warning("Prefixes will not be shared for this model: %s", obstacle)
    return False, False


def _require_usable(model: Network, expected: Tensor) -> None:
    """Refuse a model that is not causal, or whose logits Arbor cannot reproduce.

    A model that passes `_try_a_tree` needs neither check.
    """
    if not _agree(model, model.row_states(_PROBE), expected):
        raise InvalidInput(
            f"{model.config.model_type} models compute their logits in a way that Arbor cannot"
        )
    # Changing later tokens must not change earlier logits, or training would let the model see its targets.
    if not _agree(model, model.row_states(_PROBE[:2] + _TREE_TOKENS[:6])[:2], expected[:2]):
        raise InvalidInput("this is no causal language model: its tokens attend to later ones")


@torch.enable_grad()
def _try_a_tree(model: Network, expected: Tensor) -> bool:
    """Raise if the model computes a small prefix tree wrongly. Returns whether it has recurrent states."""
    embedded: list[Tensor] = []
    handed_on: dict[int, Tensor] = {}
    # Saving the recurrent state before the last token makes that token run alone, which also tests decoding.
    handover = Handover((), handed_on.__getitem__, _PATH[-2:], handed_on.__setitem__)
    tree = TreePass(TreeAttention(_BRANCHES), recurrence=TreeRecurrence(_BRANCHES, handover))
    with model.module.get_input_embeddings().register_forward_hook(
        lambda _, __, output: embedded.append(output.requires_grad_())
    ):
        states = model.tree_states(_TREE_TOKENS, tree)[_PATH]
    if not _agree(model, states.detach(), expected):
        raise ArithmeticError("a tree changes its logits")
    # No token may depend on another branch. Rounding hides a small leak in logits, but not in gradients.
    (influence,) = torch.autograd.grad(states.float().sum(), embedded[0])
    influential = influence[0].nan_to_num().any(-1).nonzero()[:, 0].tolist()
    if not set(influential) <= set(_PATH):
        raise ArithmeticError("it mixes tokens in a way of its own")
    return bool(handed_on)


def _agree(model: Network, states: Tensor, expected: Tensor) -> bool:
    bound = 1e-3 if model.dtype == torch.float32 else 1e-1
    return bool((model.logits(states) - expected).norm() <= bound * expected.float().norm())
