"""The losses, as plain sums over tokens."""

import math
from collections.abc import Iterable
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
    """One value per scored token of a micro-batch. A logprob that is not known is NaN."""

    item: Tensor
    ratio_mask: Tensor
    advantage: Tensor
    weight: Tensor
    sampler: Tensor
    old: Tensor
    reference: Tensor

    @classmethod
    def of(cls, items: list[Item], device: torch.device) -> Self:
        lengths = [item.length for item in items]

        def per_token(values: Iterable[float | list[float] | None]) -> Tensor:
            pairs = zip(values, lengths, strict=True)
            rows = [np.full(length, math.nan if value is None else value) for value, length in pairs]
            return send(np.concatenate(rows), device, torch.float32)

        return cls(
            item=send(np.repeat(np.arange(len(items)), lengths), device),
            ratio_mask=per_token(item.ratio_mask for item in items),
            advantage=per_token(item.advantage for item in items),
            weight=per_token(item.weight for item in items),
            sampler=per_token(item.sampler_logprobs for item in items),
            old=per_token(item.old_logprobs for item in items),
            reference=per_token(item.reference_logprobs for item in items),
        )

    def sequence_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum over its item."""
        return torch.zeros_like(values).index_add(0, self.item, values)[self.item]

    def sequence_mean(self, values: Tensor) -> Tensor:
        """For each token, the mean over its item. It is 0 if the mask leaves nothing."""
        count = self.sequence_sum(self.ratio_mask)
        return self.sequence_sum(values * self.ratio_mask) / count.where(count != 0, 1)


def compute_loss(logprobs: Tensor, inputs: LossInputs, loss: Loss) -> tuple[Tensor, dict[str, Tensor]]:
    """The weighted sum of the tokens' losses, and statistics that are sums too."""
    return (_preference_loss if loss.name == "preference" else _policy_loss)(logprobs, inputs, loss)


def _preference_loss(logprobs: Tensor, inputs: LossInputs, loss: Loss) -> tuple[Tensor, dict[str, Tensor]]:
    margin = loss.beta * inputs.sequence_sum(inputs.advantage * (logprobs - inputs.reference))
    # Each token bears an equal share of what belongs to its item as a whole.
    share = inputs.weight / inputs.sequence_sum(torch.ones_like(margin))
    sums = {"margin": (share * margin.detach()).sum(), "accuracy": (share * (margin > 0)).sum()}
    return -(share * torch.nn.functional.logsigmoid(margin)).sum(), sums


def _policy_loss(logprobs: Tensor, inputs: LossInputs, loss: Loss) -> tuple[Tensor, dict[str, Tensor]]:
    old = torch.where(inputs.old.isnan(), logprobs.detach(), inputs.old)
    log_ratio = logprobs - old
    match loss.ratio_level:
        case "token":
            ratio = log_ratio.exp()
        case "sequence":
            ratio = inputs.sequence_mean(log_ratio).exp()
        case "sequence_token":
            ratio = (inputs.sequence_mean(log_ratio.detach()) + (logprobs - logprobs.detach())).exp()

    advantage = inputs.advantage
    clipped = (ratio > loss.clip_high) & (advantage > 0)
    match loss.name:
        case "ppo":
            objective = torch.minimum(
                ratio * advantage, ratio.clamp(loss.clip_low, loss.clip_high) * advantage
            )
            clipped |= (ratio < loss.clip_low) & (advantage < 0)
        case "cispo":
            objective = ratio.detach().clamp(loss.clip_low, loss.clip_high) * advantage * logprobs
        case "likelihood":
            objective = advantage * logprobs - loss.pull / 2 * log_ratio.square()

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
