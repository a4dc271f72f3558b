"""Linear layers in 4 bits, which transformers quantises or reads, and bitsandbytes' kernels compute with.

bitsandbytes' own layer keeps its scales outside the module's tensors, and on some CPUs rewrites its weights
at the first call, so two processes could not share it.
"""

import logging
import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from arbor.config.basics import NF4_BLOCK
from arbor.errors import InvalidInput

# bitsandbytes warns that it could not download a CPU kernel, which Arbor would not use.
logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


class Nf4Linear(nn.Linear):
    """`weight` has two codes in each byte, and `absmax` the scale of each block of weights."""

    absmax: Tensor

    def __init__(self, original: Any, dtype: torch.dtype) -> None:
        """Stands in for a linear layer, whose bias it takes. The other tensors have yet to be assigned."""
        # Whether the layer stands for one of GPT-2's, which has its weight transposed.
        self.was_transposed = issubclass(getattr(original, "source_cls", type(original)), Conv1D)
        is_linear = isinstance(original, nn.Linear)
        inputs, outputs = (
            (original.in_features, original.out_features) if is_linear else original.weight.shape
        )
        super().__init__(inputs, outputs, bias=False, device="meta")
        self.bias, self.dtype = original.bias, dtype
        self.register_buffer("absmax", torch.empty(math.ceil(self.weight.numel() / NF4_BLOCK), device="meta"))

    def forward(self, input: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        output: Tensor = matmul_4bit(input.to(self.dtype), self.weight, self._state(), bias=self.bias)
        return output

    def dequantised(self) -> nn.Module:
        from bitsandbytes.functional import dequantize_4bit

        weight = dequantize_4bit(self.weight, self._state())
        with torch.device("meta"):
            plain = Conv1D(*weight.shape) if self.was_transposed else nn.Linear(*weight.T.shape)
        plain.weight = nn.Parameter((weight.T if self.was_transposed else weight).contiguous(), False)
        plain.bias = self.bias
        return plain

    def _state(self) -> Any:
        from bitsandbytes.functional import QuantState

        shape = torch.Size((self.out_features, self.in_features))
        return QuantState(self.absmax, shape, blocksize=NF4_BLOCK, quant_type="nf4", dtype=self.dtype)


def take_over_layers(module: nn.Module, dtype: torch.dtype) -> None:
    """Replace bitsandbytes' layers with Arbor's, on the CPU."""
    from bitsandbytes.functional import dequantize_blockwise
    from bitsandbytes.nn import Linear4bit

    for name in [name for name, layer in module.named_modules() if isinstance(layer, Linear4bit)]:
        theirs: Any = module.get_submodule(name)
        ours, state = Nf4Linear(theirs, dtype), theirs.weight.quant_state
        if state.blocksize != NF4_BLOCK:
            raise InvalidInput(f"{name} is quantised in blocks of {state.blocksize}, and not of {NF4_BLOCK}")
        # Scales that are quantised themselves are expanded once, as bitsandbytes would at every call.
        scales = (
            dequantize_blockwise(state.absmax, state.state2) + state.offset if state.nested else state.absmax
        )
        ours.weight = nn.Parameter(theirs.weight.data.flatten().view(torch.uint8).cpu(), False)
        ours.absmax = scales.float().cpu()
        module.set_submodule(name, ours)


def dequantise(module: Any) -> None:
    """Make a model an ordinary one, with the weights that its 4 bits stand for."""
    for name, layer in list(module.named_modules()):
        if isinstance(layer, Nf4Linear):
            module.set_submodule(name, layer.dequantised())
    if quantiser := getattr(module, "hf_quantizer", None):
        quantiser.remove_quantization_config(module)
        vars(module).pop("_weight_conversions", None)
