"""Sums of where a mixture of experts routes a pass's tokens, for `algorithms/load_balancing.py`."""

from typing import Any

import torch
from torch import Tensor

from arbor.algorithms.load_balancing import CHOSEN, PROBABILITY, ROUTED

_EXPERTS_PER_TOKEN = ("num_experts_per_tok", "top_k_experts", "moe_topk", "top_k")


def routing_of(router_logits: list[Tensor], repeats: Tensor, config: Any) -> Tensor:
    """For each expert, sums over all layers: [3, experts] of tokens, times chosen, router probability.

    `repeats` says how many tokens each position counts for, since a shared prefix is computed only once.
    """
    top_k = next(getattr(config, name) for name in _EXPERTS_PER_TOKEN if hasattr(config, name))
    sums = []
    for logits in router_logits:
        probabilities = logits.reshape(len(repeats), -1).float().softmax(-1)
        chosen = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(top_k).indices, 1)
        sums.append((torch.stack([torch.ones_like(chosen), chosen, probabilities]) * repeats[:, None]).sum(1))
    return torch.stack(sums).sum(0)


def routing_gradient(routing: Tensor, slopes: list[float]) -> Tensor:
    gradient = torch.zeros_like(routing)
    gradient[-1] = torch.tensor(slopes)
    return gradient


def named_sums(routing: Tensor) -> dict[str, float]:
    tokens, chosen, probabilities = routing.tolist()
    by_expert = ((CHOSEN, chosen), (PROBABILITY, probabilities))
    return {ROUTED: tokens[0]} | {
        name.format(expert): value for name, values in by_expert for expert, value in enumerate(values)
    }
