"""Loading a causal language model from its folder, for the trainer or the built-in worker."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from arbor.config.basics import Quantization
from arbor.errors import InvalidInput
from arbor.modeling import reading, tensors
from arbor.modeling.attention import TreeAttention
from arbor.modeling.blocks import Branch
from arbor.modeling.network import Network, TokenIds
from arbor.modeling.proof import switch_to_trees
from arbor.modeling.shared_weights import SharedWeights, borrow
from arbor.modeling.tree_pass import RowAttention, TreePass
from arbor.protocol.loans import Loan

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

T = TypeVar("T")


class LanguageModel(Network):
    """A model loaded from a folder. `takes_trees` says if it can compute a prefix tree of sequences."""

    def __init__(
        self,
        folder: Path,
        dtype: torch.dtype | None,
        device: torch.device,
        quantization: Quantization | None = None,
        *,
        lends: bool = False,
        loan: Loan | None = None,
    ) -> None:
        """If `dtype` is None, the parameters keep their files' dtype and stay memory-mapped.

        A model that `lends` its weights gives out loans, with which other processes make theirs.
        """
        # cuDNN's attention is turned off, since its setup for each new shape takes longer than a pass.
        torch.backends.cuda.enable_cudnn_sdp(False)
        self.shared_weights: SharedWeights | None = None
        if loan:
            module = reading.skeleton_of(folder, dtype)
            borrow(module, loan, module.dtype, device)
        else:
            module = reading.read_module(folder, dtype, quantization, device).requires_grad_(False)
            if lends:
                self.shared_weights = SharedWeights(module, device)
            else:
                _move(module, device, copies_parameters=bool(dtype))
        super().__init__(module, dtype or module.dtype, device)
        self.layers = [each for each in module.modules() if isinstance(each, GradientCheckpointingLayer)]
        # Makes the attention for a pass without a KV cache. On CUDA the trainer sets a faster one.
        self.attention: Callable[[list[Branch]], RowAttention] = TreeAttention
        # Whether sequences can be merged into a prefix tree, and whether any layer has a recurrent state.
        self.takes_trees, self.recurrent = switch_to_trees(self, loan.proven if loan else None)

    def loan(self) -> Loan:
        if not self.shared_weights:
            raise InvalidInput("this model was not loaded to lend its weights")
        return self.shared_weights.loan((self.takes_trees, self.recurrent))

    @property
    def has_fast_paths(self) -> bool:
        return self.takes_trees and self.device.type in tensors.HAS_FAST_PATHS

    def run(self, compute: Callable[[], T]) -> T:
        """Run one micro-batch's `compute`. The FSDP subclass overrides this to gather its weights first."""
        return compute()

    def sequence_states(self, tokens: TokenIds) -> Tensor:
        """Final hidden states of one whole sequence, through whichever attention the model is set to."""
        if not self.takes_trees:
            return self.row_states(tokens)
        branch = Branch(np.arange(len(tokens)), len(tokens))
        return self.tree_states(tokens, TreePass(self.attention([branch])))

    def read_weights(self, folder: Path) -> dict[str, Tensor]:
        """Read weights to pass to `assign`. Tensors stored in the model's dtype stay memory-mapped."""
        weights: dict[str, Tensor] = reading.read_module(folder, self.dtype).state_dict()
        if not tensors.same_shapes(weights, self.module.state_dict()):
            raise InvalidInput(f"{folder} holds a model of another shape")
        return weights

    def assign(self, weights: dict[str, Tensor]) -> None:
        self.module.load_state_dict(weights)

    def compute_with(self, weights: dict[str, Tensor]) -> None:
        """Like `assign`, but a CPU makes no copy, so the weights' files must not change while in use."""
        if self.device.type != "cpu":
            return self.assign(weights)
        for name, tensor in self.module.state_dict(keep_vars=True).items():
            tensor.data = weights[name]
        return None


def _move(module: Any, device: torch.device, copies_parameters: bool) -> None:
    module.to(device)
    if device.type == "cpu":
        # Memory-mapped tensors are copied, since they would change if someone overwrote their file.
        for tensor in [*module.buffers(), *(module.parameters() if copies_parameters else [])]:
            if not tensor.untyped_storage().resizable():  # Only memory-mapped storage cannot be resized.
                tensor.data = tensor.data.clone()
