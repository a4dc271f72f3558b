"""The losses. Each is a function from a micro-batch's tokens to a loss for each token.

The trainer computes the losses, but the server, which has no torch, reads this file's tables. The code
therefore uses tensors' own methods (`x.exp()`, `x.where(...)`) and never imports torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal

from arbor.algorithms import normalisers
from arbor.config.run import LossTypeName, RunOptions
from arbor.protocol.messages import Loss, LossSettings

if TYPE_CHECKING:
    from torch import Tensor

# The cap on p_trainer / p_sampler, the weight that corrects a token's loss for off-policy sampling.
MAX_SAMPLER_CORRECTION = 3.0
# CISPO's cap on the ratio in the ScaleRL paper, which TRL recommends.
_DEFAULT_CISPO_CAP = 5.0

# Whether importance ratios are per token or per sequence. GSPO's `sequence_token` has per-token gradients.
RatioLevel = Literal["token", "sequence", "sequence_token"]


@dataclass(frozen=True)
class Tokens:
    """The scored tokens of a micro-batch. Every tensor has one value for each token."""

    # Logprobs under the weights being trained. No other field carries a gradient.
    logprobs: Tensor
    # Logprobs under the weights from before the step's first update.
    old_logprobs: Tensor
    # The logprobs that the worker reported when sampling. NaN for text that Arbor did not sample.
    sampler_logprobs: Tensor
    # Logprobs under the weights that training began from. NaN unless computed, as GRPO does for `beta`.
    reference_logprobs: Tensor
    # The teacher's logprobs. NaN for a token that no teacher has scored.
    teacher_logprobs: Tensor
    advantages: Tensor
    # Each token's weight in the total loss. `compute_loss` applies the weights, so a loss must not.
    weights: Tensor
    # The index of the training sequence that each token belongs to.
    sequence: Tensor
    # Each token's weight in its sequence's importance ratio.
    ratio_mask: Tensor

    @cached_property
    def log_ratio(self) -> Tensor:
        return self.logprobs - self.old_logprobs

    def ratio(self, level: RatioLevel) -> Tensor:
        """The importance ratio of the new policy to the old."""
        match level:
            case "token":
                return self.log_ratio.exp()
            case "sequence":
                return self.sequence_mean(self.log_ratio).exp()
            case "sequence_token":
                own_gradient = self.logprobs - self.logprobs.detach()
                return (self.sequence_mean(self.log_ratio.detach()) + own_gradient).exp()

    def sequence_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum of `values` over all tokens of its sequence."""
        return values.new_zeros(values.shape).index_add(0, self.sequence, values)[self.sequence]

    def sequence_mean(self, values: Tensor) -> Tensor:
        """For each token, the mean of `values` over its sequence, weighted by `ratio_mask`, or else 0."""
        count = self.sequence_sum(self.ratio_mask)
        return self.sequence_sum(values * self.ratio_mask) / count.where(count != 0, 1)


@dataclass(frozen=True)
class TokenLosses:
    losses: Tensor
    # Further values for each token, by name. A GRPO step reports the mean of each as a metric.
    statistics: dict[str, Tensor] = field(default_factory=dict)


def ppo(
    tokens: Tokens, clip_low: float = 0, clip_high: float = math.inf, ratio_level: RatioLevel = "token"
) -> TokenLosses:
    """The clipped surrogate objective. Without bounds it is plain importance sampling."""
    ratio, advantages = tokens.ratio(ratio_level), tokens.advantages
    objective = (ratio * advantages).minimum(ratio.clamp(clip_low, clip_high) * advantages)
    clipped = ((ratio > clip_high) & (advantages > 0)) | ((ratio < clip_low) & (advantages < 0))
    return TokenLosses(-objective, {"clip_fraction": clipped})


def cispo(
    tokens: Tokens, clip_low: float = 0, clip_high: float = math.inf, ratio_level: RatioLevel = "token"
) -> TokenLosses:
    """The policy gradient, weighted by a clipped ratio. Unlike in PPO, a clipped token keeps its gradient."""
    ratio, advantages = tokens.ratio(ratio_level), tokens.advantages
    objective = ratio.detach().clamp(clip_low, clip_high) * advantages * tokens.logprobs
    return TokenLosses(-objective, {"clip_fraction": (ratio > clip_high) & (advantages > 0)})


def cross_entropy(tokens: Tokens) -> TokenLosses:
    """Each token's negative logprob, times its advantage, which is 1 in SFT."""
    return TokenLosses(-tokens.advantages * tokens.logprobs)


def dro(tokens: Tokens, dro_beta: float) -> TokenLosses:
    """Direct reward optimisation: the policy gradient, with a quadratic penalty on leaving the old policy."""
    return TokenLosses(dro_beta / 2 * tokens.log_ratio.square() - tokens.advantages * tokens.logprobs)


def dppo(
    tokens: Tokens, dppo_mask_low: float, dppo_mask_high: float, adv_tau: float, kl_tau: float
) -> TokenLosses:
    """Like PPO, but a token is dropped when its probability moves too far by difference, not by ratio."""
    rise, advantages = tokens.logprobs.exp() - tokens.old_logprobs.exp(), adv_tau * tokens.advantages
    dropped = (rise > dppo_mask_high).where(advantages > 0, rise < -dppo_mask_low)
    objective = tokens.log_ratio.where(~dropped, -math.inf).exp() * advantages
    return TokenLosses(kl_tau * tokens.log_ratio.square() - objective)


def dpo(tokens: Tokens, dpo_beta: float, label_smoothing: float = 0) -> TokenLosses:
    """DPO. Each sequence holds two replies, with advantage 1 on the preferred and -1 on the rejected."""
    gains = tokens.advantages * (tokens.logprobs - tokens.reference_logprobs)
    margin = dpo_beta * tokens.sequence_sum(gains)
    # This is -log sigmoid(margin). Smoothing mixes in the flipped label's loss, which is larger by `margin`.
    loss = (-margin).logaddexp(margin.new_zeros(())) + label_smoothing * margin
    # DPO's loss belongs to a pair of replies as a whole, so it is divided equally among their tokens.
    length = tokens.sequence_sum(margin.new_ones(margin.shape))
    part = tokens.weights / length
    statistics = {"margin": part * margin, "accuracy": part * (margin > 0)}
    return TokenLosses(loss / length, statistics)


# The loss functions, by their name in a `Loss` message, whose settings are their keyword arguments.
LOSSES: dict[str, Callable[..., TokenLosses]] = {
    "ppo": ppo,
    "cispo": cispo,
    "cross_entropy": cross_entropy,
    "dro": dro,
    "dppo": dppo,
    "dpo": dpo,
}


def compute_loss(tokens: Tokens, loss: Loss) -> tuple[Tensor, dict[str, Tensor]]:
    """The weighted sum of the tokens' losses, and the sums of their statistics."""
    statistics = {}
    if loss.teacher_weight:
        teacher_kl = (tokens.old_logprobs - tokens.teacher_logprobs).nan_to_num(nan=0.0)
        tokens = replace(tokens, advantages=tokens.advantages - loss.teacher_weight * teacher_kl)
        statistics = {"teacher_kl": teacher_kl, "taught_tokens": tokens.teacher_logprobs.isfinite()}
    result = LOSSES[loss.name](tokens, **loss.settings)
    # Importance sampling corrects for tokens that were sampled with older weights or with other rounding.
    gap = (tokens.old_logprobs - tokens.sampler_logprobs).nan_to_num(nan=0.0)
    correction = (
        _tapered_correction(tokens) if loss.off_policy else gap.exp().clamp(max=MAX_SAMPLER_CORRECTION)
    )
    losses = result.losses * correction
    statistics |= result.statistics | {
        "logprob_gap": gap.abs(),
        "sampled_tokens": tokens.sampler_logprobs.isfinite(),
    }
    if loss.kl_weight:
        statistics["kl"] = _kl_from_reference(tokens)
        losses = losses + loss.kl_weight * statistics["kl"]
    return (losses * tokens.weights).sum(), {name: each.detach().sum() for name, each in statistics.items()}


def _tapered_correction(tokens: Tokens) -> Tensor:
    """The importance weights for a fixed set of rollouts, from "Tapered Off-Policy REINFORCE" (2025).

    A good rollout counts in full, however unlikely it is. A bad one fades as the policy leaves it, since
    pushing it down for ever would ruin the model. Text that Arbor did not sample counts as the reference's.
    """
    source = tokens.sampler_logprobs.where(tokens.sampler_logprobs.isfinite(), tokens.reference_logprobs)
    ratio = tokens.sequence_sum((tokens.old_logprobs - source).nan_to_num(nan=0.0)).clamp(max=0).exp()
    return ratio.where(tokens.advantages < 0, 1)


def _kl_from_reference(tokens: Tokens) -> Tensor:
    """The k3 estimate of the KL divergence, times the importance ratio so that its gradient is unbiased."""
    drift = tokens.reference_logprobs - tokens.logprobs
    return (drift.exp() - drift - 1) * tokens.ratio("token")


@dataclass(frozen=True)
class LossType:
    """The loss function, settings and normaliser that one value of the run option `loss_type` selects."""

    # The key of the loss function in `LOSSES`.
    loss: str
    settings: Callable[[RunOptions], LossSettings]
    normaliser: normalisers.Normaliser


def _ppo_settings(options: RunOptions) -> LossSettings:
    high = options.epsilon if options.epsilon_high is None else options.epsilon_high
    level = options.importance_sampling_level
    return {"clip_low": 1 - options.epsilon, "clip_high": 1 + high, "ratio_level": level}


def _cispo_settings(options: RunOptions) -> LossSettings:
    cap = _DEFAULT_CISPO_CAP if options.epsilon_high is None else options.epsilon_high
    return {"clip_high": cap, "ratio_level": options.importance_sampling_level}


LOSS_TYPES: dict[LossTypeName, LossType] = {
    "grpo": LossType("ppo", _ppo_settings, normalisers.sequence_mean),
    "dapo": LossType("ppo", _ppo_settings, normalisers.token_mean),
    "bnpo": LossType("ppo", _ppo_settings, normalisers.token_mean),
    "dr_grpo": LossType("ppo", _ppo_settings, normalisers.constant_length),
    "cispo": LossType("cispo", _cispo_settings, normalisers.token_mean),
}
