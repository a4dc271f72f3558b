"""Reading a forward or forward/backward request. Loops lets a datum leave out more than Tinker does."""

from functools import partial
from typing import Any, Literal

import numpy as np
from pydantic import NonNegativeInt, StrictBool

from arbor.api.training_sdks.bodies import Body, ModelInput
from arbor.api.training_sdks.checks import (
    Array,
    DataChecks,
    columns_of,
    loss_settings,
    require_finite,
    require_names,
)
from arbor.errors import InvalidInput
from arbor.protocol.tokens import floats
from arbor.store.tinker_calls import NO_TARGET, Datum, ForwardBackwardCall

LoopsLoss = Literal["cross_entropy", "importance_sampling", "ppo", "cispo", "dro", "dppo", "dpo"]

SUMMED = "skip_token_normalization"
_OPTIONAL_INPUTS = ("target_tokens", "weights", "mask")
_FACTORS = ("mask", "weights", "advantages")
_RL_INPUTS = ("logprobs", "advantages")
_CLIPPING = {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2}
# The inputs that each loss needs, and its settings with their defaults.
_LOSSES: dict[LoopsLoss, tuple[tuple[str, ...], dict[str, float]]] = {
    "cross_entropy": ((), {}),
    "importance_sampling": (_RL_INPUTS, {}),
    "ppo": (_RL_INPUTS, _CLIPPING),
    "cispo": (_RL_INPUTS, _CLIPPING),
    "dro": (_RL_INPUTS, {"beta": 0.05}),
    "dppo": (_RL_INPUTS, {"dppo_mask_low": 0.2, "dppo_mask_high": 0.2, "adv_tau": 1.0, "kl_tau": 1e-3}),
    "dpo": (("ref_logprobs",), {"beta": 0.1, "label_smoothing": 0.0}),
}


class TensorData(Body):
    # The tensor's values, flat or nested. A null stands for NaN.
    data: list[Any]
    shape: list[NonNegativeInt]


class LoopsDatum(Body):
    model_input: ModelInput
    loss_fn_inputs: dict[str, TensorData]
    routed_experts_ref: None = None


class PassBody(Body):
    data: list[LoopsDatum]
    loss_fn: LoopsLoss = "cross_entropy"
    loss_fn_config: dict[str, StrictBool | float] | None = None
    top_k_logprobs: int = 0

    def call(self, checks: DataChecks, backward: bool) -> ForwardBackwardCall:
        loss, asked = self.loss_fn, dict(self.loss_fn_config or {})
        if self.top_k_logprobs:
            raise InvalidInput("top_k_logprobs is not supported; use a sampler's topk_prompt_logprobs")
        if loss == "dpo" and len(self.data) % 2:
            raise InvalidInput("dpo takes pairs: a chosen datum, and then a rejected one")
        averaged = not asked.pop(SUMMED, False)
        settings = loss_settings(loss, _LOSSES[loss][1], {name: float(asked[name]) for name in asked})
        data = checks.read_all(self.data, partial(_datum, loss, checks))
        return ForwardBackwardCall(data, loss, backward, averaged=averaged, **settings)


def _datum(loss: LoopsLoss, checks: DataChecks, message: LoopsDatum) -> Datum:
    checks.require_input(tokens := np.array(message.model_input.tokens()))
    require_names(loss, message.loss_fn_inputs, _LOSSES[loss][0], _OPTIONAL_INPUTS)
    inputs = {name: _array(name, tensor, checks) for name, tensor in message.loss_fn_inputs.items()}
    if "target_tokens" not in inputs:
        _require_nothing_at_the_end([inputs[name] for name in _FACTORS if name in inputs])
    if "advantages" in inputs and inputs["advantages"].size == 1:
        inputs["advantages"] = inputs["advantages"].repeat(len(tokens))
    targets = inputs.setdefault("target_tokens", np.append(tokens[1:], NO_TARGET))
    columns, scored = columns_of(loss, tokens, inputs), targets != NO_TARGET
    checks.require_ids(f"target_tokens, but for {NO_TARGET},", np.where(scored, targets, 0))

    # Start at 1 for each token with a target, then multiply by any weights or advantages that were sent.
    advantages = scored.astype(float)
    for name in _FACTORS:
        if name in inputs:
            advantages = advantages * np.where(advantages, inputs[name], 0)
            require_finite(name, advantages)
    logprobs = inputs.get(name := "ref_logprobs" if loss == "dpo" else "logprobs")
    if logprobs is not None:
        require_finite(name, logprobs[advantages != 0])
        # A token with no advantage has no loss at all, not even a penalty.
        logprobs = floats(np.where(floats(advantages), logprobs, np.nan))
    return Datum(
        tokens.astype(np.int32),
        targets.ravel().astype(np.int32),
        columns,
        floats(advantages.ravel()),
        logprobs,
    )


def _array(name: str, tensor: TensorData, checks: DataChecks) -> Array:
    checks.require_room(tensor.shape)
    return np.array(tensor.data, None if name == "target_tokens" else float).reshape(tensor.shape)


def _require_nothing_at_the_end(factors: list[Array]) -> None:
    """Refuse a loss weight on the last token, which predicts nothing: the weights must be off by one."""
    lasts = [np.nan_to_num(values.flat[-1]) for values in factors if values.size > 1]
    if lasts and all(lasts):
        raise InvalidInput(
            "without target_tokens, each position predicts the next token, so the last one cannot be "
            "trained; shift the inputs one place to the left, or give target_tokens"
        )
