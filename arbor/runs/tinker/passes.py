"""A Tinker forward or forward-backward call, as a pass of the trainer."""

import math

import numpy as np

from arbor.algorithms.updates import TrainablePolicy
from arbor.protocol.messages import Loss, LossSettings, Result, TrainingSequence, Turn
from arbor.protocol.tokens import TokenChain
from arbor.store.tinker_calls import Datum, ForwardBackwardCall


async def run_pass(policy: TrainablePolicy, call: ForwardBackwardCall) -> Result:
    compute = policy.forward_backward if call.backward else policy.forward
    return await compute(list(map(_sequence, call.data)), _loss(call))


def _sequence(datum: Datum) -> TrainingSequence:
    # Every token of a datum is an input. A completion's last token never is, so a placeholder follows them.
    turn = Turn(TokenChain.of(np.append(datum.tokens, 0)), prompt_length=1, targets=datum.targets)
    return TrainingSequence(
        [turn], datum.advantages, old_logprobs=datum.logprobs, ratio_mask=datum.ratio_mask
    )


def _loss(call: ForwardBackwardCall) -> Loss:
    high = math.inf if call.clip_high_threshold is None else call.clip_high_threshold
    bounds: LossSettings = {"clip_low": call.clip_low_threshold or 0.0, "clip_high": high}
    match call.loss:
        case "cross_entropy":
            return Loss("cross_entropy")
        case "dro":
            return Loss("dro", {"dro_beta": call.dro_beta})
        case "importance_sampling" | "ppo":
            return Loss("ppo", bounds)
        case "cispo":
            return Loss("cispo", bounds)
        case "gspo":
            return Loss("ppo", bounds | {"ratio_level": "sequence_token"})
