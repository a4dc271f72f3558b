"""Copies of the weights, laid out once for the CPU's kernels, which otherwise do that in every product."""

from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from arbor.modeling.adapters import AdaptedLayer, Product
from arbor.modeling.model import LanguageModel

_USUAL_BATCH = 32
# The relative error allowed for storing a matrix in fp16. An fp32 matmul's own rounding is as large.
_NEGLIGIBLE = 1e-6
# Making the copy takes about as long as it saves in this many products, so until then it is not made.
USES_BEFORE_PACKING = 8


def pack_on_use(model: LanguageModel) -> None:
    """Give the linear layers matmuls for their present weights, if the device is a CPU that has them."""
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return
    has_bf16_kernels = model.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if model.dtype == torch.float32 or has_bf16_kernels:
        for layer in model.linear_layers.values():
            if isinstance(layer, AdaptedLayer) and nn.Linear in type(layer).__bases__:
                layer.packed = _PackedOnUse(layer)


class _PackedOnUse:
    def __init__(self, layer: Any) -> None:
        self._layer, self._uses = layer, 0

    def __call__(self, input: Tensor) -> Tensor:
        layer, self._uses = self._layer, self._uses + 1
        if self._uses == USES_BEFORE_PACKING:
            with suppress(RuntimeError, MemoryError):  # There may be no memory for the copy.
                layer.packed = _packed(layer.weight, layer.bias)
        return _linear(layer.weight, layer.bias, input)


def _packed(weight: Tensor, bias: Tensor | None) -> Product:
    bias = None if bias is None else bias.clone()
    # Decoding is bound by memory bandwidth. Most weights were published in 16 bits, so this kernel can read
    # them as fp16 without loss, while it still computes in fp32.
    if weight.dtype == torch.float32 and torch.backends.quantized.engine == "x86" and _fits_fp16(weight):
        return partial(_from_fp16, torch.ops.quantized.linear_prepack_fp16(weight, bias))
    return partial(_linear, torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_BATCH), bias)


def _fits_fp16(weight: Tensor) -> bool:
    return all((rows.half() - rows).norm() <= _NEGLIGIBLE * rows.norm() for rows in weight.split(1024))


def _from_fp16(weight: torch.ScriptObject, input: Tensor) -> Tensor:
    output: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(input, weight)
    return output


def _linear(weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")
    return output
