"""The policy-gradient losses, as plain sums over tokens."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from arbor.modeling.tensors import send
from arbor.protocol.messages import Item, Loss

# The most that a token can be up-weighted for having been unlikely under the sampler.
MAX_SAMPLER_CORRECTION = 3.0


@dataclass(frozen=True)
class LossInputs:
    """One value per completion token of a micro-batch. A logprob that is not known is NaN."""

    item: Tensor
    item_length: Tensor
    advantage: Tensor
    weight: Tensor
    sampler: Tensor
    old: Tensor
    reference: Tensor

    @classmethod
    def of(cls, items: list[Item], device: torch.device) -> Self:
        lengths = [completion_length(item) for item in items]
        owner = send(np.repeat(np.arange(len(items)), lengths), device)

        def per_item(values: list[float] | list[int]) -> Tensor:
            return send(values, device, torch.float32)[owner]

        def per_token(lists: list[list[float] | None]) -> Tensor:
            filled = (values or [math.nan] * length for values, length in zip(lists, lengths, strict=True))
            return send([value for values in filled for value in values], device, torch.float32)

        return cls(
            item=owner,
            item_length=per_item(lengths),
            advantage=per_item([item.advantage for item in items]),
            weight=per_item([item.weight for item in items]),
            sampler=per_token([item.sampler_logprobs for item in items]),
            old=per_token([item.old_logprobs for item in items]),
            reference=per_token([item.reference_logprobs for item in items]),
        )


def completion_length(item: Item) -> int:
    return sum(len(call.completion) for call in item.calls)


def policy_loss(logprobs: Tensor, inputs: LossInputs, loss: Loss) -> tuple[Tensor, dict[str, Tensor]]:
    """The weighted sum of the tokens' losses, and statistics that are sums too."""
    old = torch.where(inputs.old.isnan(), logprobs.detach(), inputs.old)
    log_ratio = logprobs - old
    if loss.ratio_level == "sequence":
        totals = torch.zeros_like(log_ratio).index_add(0, inputs.item, log_ratio)
        ratio = (totals[inputs.item] / inputs.item_length).exp()
    else:
        ratio = log_ratio.exp()

    advantage = inputs.advantage
    clipped = (ratio > loss.clip_high) & (advantage > 0)
    match loss.name:
        case "ppo":
            objective = torch.minimum(
                ratio * advantage, ratio.clamp(loss.clip_low, loss.clip_high) * advantage
            )
            clipped |= (ratio < loss.clip_low) & (advantage < 0)
        case "cispo":
            objective = ratio.detach().clamp(max=loss.clip_high) * advantage * logprobs

    gap = (old - inputs.sampler).nan_to_num(nan=0.0)
    token_losses = -objective * gap.exp().clamp(max=MAX_SAMPLER_CORRECTION)
    sums = {
        "clipped": clipped.sum(),
        "gap": gap.abs().sum(),
        "sampled_tokens": inputs.sampler.isfinite().sum(),
    }
    if loss.beta:
        drift = inputs.reference - logprobs
        # The factor is 1 on policy, where its gradient makes the estimator's gradient unbiased.
        kl = (drift.exp() - drift - 1) * log_ratio.exp()
        token_losses = token_losses + loss.beta * kl
        sums["kl"] = kl.detach().sum()
    return (token_losses * inputs.weight).sum(), sums
