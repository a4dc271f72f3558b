"""Copies of the weights, laid out once for the CPU's kernels, which otherwise do that in every product."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from arbor.modeling.adapters import Product
from arbor.modeling.model import LanguageModel

_USUAL_BATCH = 32
# The relative error allowed for storing a matrix in fp16. An fp32 matmul's own rounding is as large.
_NEGLIGIBLE = 1e-6


def pack(model: LanguageModel) -> None:
    """Start making the copies in other threads. A layer that is used before its copy is made waits for it."""
    threads = ThreadPoolExecutor(torch.get_num_threads())
    # The largest go first, or one thread would still be packing the head when the others have finished.
    for layer in sorted(_layers_to_pack(model), key=lambda layer: -layer.weight.numel()):
        # The thread gets tensors of its own, since an update frees the parameters' memory at any moment.
        weight, bias = layer.weight.detach(), None if layer.bias is None else layer.bias.detach()
        layer.packed = _BeingPacked(threads.submit(_packed, weight, bias))
    threads.shutdown(wait=False)


def unpack(model: LanguageModel) -> None:
    """Drop the copies, and read the weights as they are. Trained weights change too often to be packed."""
    for layer in _layers_to_pack(model):
        if isinstance(layer.packed, _BeingPacked):
            layer.packed.product.cancel()
        layer.packed = partial(_linear, layer.weight, layer.bias)


def _layers_to_pack(model: LanguageModel) -> list[Any]:
    if model.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return []
    has_bf16_kernels = model.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if model.dtype != torch.float32 and not has_bf16_kernels:
        return []
    return [layer for layer in model.linear_layers.values() if nn.Linear in type(layer).__bases__]


@dataclass(frozen=True)
class _BeingPacked:
    product: Future[Product]

    def __call__(self, input: Tensor) -> Tensor:
        return self.product.result()(input)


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
