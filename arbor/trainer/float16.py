"""The backward pass in float16, in which gradients must be scaled to stay within range.

Unlike torch's GradScaler this keeps no state and skips no step, so a replayed step gives the same weights.
"""

import torch
from torch import Tensor, nn

# The largest gradient of an output is scaled to each of these in turn, until the pass does not overflow.
_SCALES = (2.0**5, 2.0**1, 2.0**-3, 2.0**-7)


def scaled_backward(outputs: list[Tensor], weights: list[Tensor], leaves: list[Tensor]) -> None:
    """Backpropagate with loss scaling into `leaves`' fp32 grads, which get inf if every scale overflows."""
    largest = float(nn.utils.get_total_norm(weights, torch.inf)) or 1
    for scale in _SCALES:
        scaled = [each / largest * scale for each in weights]
        gradients = torch.autograd.grad(outputs, leaves, scaled, retain_graph=True, materialize_grads=True)
        if nn.utils.get_total_norm(gradients).isfinite():
            break
    for leaf, gradient in zip(leaves, gradients, strict=True):
        leaf.grad = torch.zeros_like(leaf, dtype=torch.float32) if leaf.grad is None else leaf.grad
        leaf.grad.add_(gradient, alpha=largest / scale)
