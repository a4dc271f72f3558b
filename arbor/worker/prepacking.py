"""Weights laid out once for the CPU's kernels, which otherwise do that again in every product."""

from functools import partial

import torch
from torch import Tensor, nn

from arbor.modeling.model import LanguageModel

_USUAL_BATCH = 32


def prepack(model: LanguageModel) -> None:
    """It makes a copy, so call it again when the weights change. torch.compile uses the same operators."""
    on_cpu = model.device.type == "cpu" and torch.backends.mkldnn.is_available()
    if on_cpu and (
        model.dtype == torch.float32
        or (model.dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    ):
        for layer in model.linear_layers.values():
            if type(layer) is nn.Linear:
                packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, _USUAL_BATCH)
                vars(layer)["forward"] = partial(_linear, packed, layer.bias)


def _linear(weight: Tensor, bias: Tensor | None, input: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(input, weight, bias, "none", [], "")
    return output
