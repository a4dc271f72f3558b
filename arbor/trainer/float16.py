"""The backward pass in float16, whose range is too narrow for gradients as they are.

Unlike torch's GradScaler this keeps no state and skips no step, so a replay gives the same weights.
"""

import torch
from torch import Tensor, nn

# What the largest gradient of a logprob is scaled to. Each is tried if the one before overflows.
_SCALES = (2.0**5, 2.0**1, 2.0**-3, 2.0**-7)


def scaled_backward(loss: Tensor, logprobs: Tensor, parameters: list[nn.Parameter]) -> None:
    """Adds to the parameters' fp32 gradients. One that stays infinite is for the optimizer to report."""
    (weights,) = torch.autograd.grad(loss, logprobs)
    largest = float(weights.abs().max()) or 1
    for scale in _SCALES:
        gradients = torch.autograd.grad(
            logprobs, parameters, weights / largest * scale, retain_graph=True, materialize_grads=True
        )
        if nn.utils.get_total_norm(gradients).isfinite():
            break
    for parameter, gradient in zip(parameters, gradients, strict=True):
        assert parameter.grad is not None
        parameter.grad.add_(gradient, alpha=largest / scale)
