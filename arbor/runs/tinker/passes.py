"""Converting a Tinker `forward` or `forward_backward` call into a trainer's batch, and its result back."""

import math

import numpy as np

from arbor.algorithms.updates import TrainablePolicy
from arbor.protocol.messages import Loss, LossSettings, TrainingSequence, Turn
from arbor.protocol.tokens import Floats, TokenChain
from arbor.store.tinker_calls import NO_TARGET, Datum, ForwardBackwardCall, ForwardBackwardResult


async def run_pass(
    policy: TrainablePolicy, call: ForwardBackwardCall
) -> tuple[ForwardBackwardResult, dict[str, float]]:
    """Run the call's forward pass, and backward if asked. Returns the client's result and summed metrics."""
    compute = policy.forward_backward if call.backward else policy.forward
    sequences = list(map(_sequence, call.data))
    batch = list(map(_preference_pair, sequences[::2], sequences[1::2])) if call.loss == "dpo" else sequences
    result = await compute(batch, _loss(call))
    boundaries = np.cumsum([each.length for each in sequences[:-1]], dtype=int)
    scored = np.split(np.concatenate(result.in_order()), boundaries)
    logprobs = list(map(_logprobs_by_position, call.data, scored))
    columns = [datum.columns for datum in call.data]
    answer = ForwardBackwardResult(result.sums["loss"], logprobs, columns, call.units, call.averaged)
    return answer, result.sums


def _sequence(datum: Datum) -> TrainingSequence:
    """Convert a Tinker datum. Positions before its first target become the prompt, which needs no logits."""
    columns = datum.columns or 1
    skipped = int((datum.targets != NO_TARGET).argmax()) // columns
    targets = datum.targets[skipped * columns :].clip(min=0)
    advantages, logprobs, ratio_mask = (
        None if values is None else values[skipped * columns :]
        for values in (datum.advantages, datum.logprobs, datum.ratio_mask)
    )
    # The trainer never feeds a turn's last token to the model, so a dummy token follows the datum's tokens.
    turn = Turn(TokenChain.of(np.append(datum.tokens, 0)), prompt_length=1 + skipped, targets=targets)
    return TrainingSequence([turn], advantages, old_logprobs=logprobs, ratio_mask=ratio_mask)


def _preference_pair(chosen: TrainingSequence, rejected: TrainingSequence) -> TrainingSequence:
    """Join a DPO pair into one sequence, in which the rejected reply's tokens have negative weights."""
    signs = np.repeat([1, -1], [chosen.length, rejected.length])
    return TrainingSequence(
        chosen.turns + rejected.turns,
        signs * np.r_[chosen.advantages, rejected.advantages],
        reference_logprobs=np.nan_to_num(np.r_[chosen.old_logprobs, rejected.old_logprobs]),
    )


def _logprobs_by_position(datum: Datum, scored: Floats) -> Floats:
    """Spread the trainer's logprobs over all the datum's positions, with NaN where there is no target."""
    logprobs = np.pad(scored, (len(datum.targets) - len(scored), 0))
    logprobs[datum.targets == NO_TARGET] = np.nan
    return logprobs


def _loss(call: ForwardBackwardCall) -> Loss:
    high = math.inf if call.clip_high_threshold is None else call.clip_high_threshold
    bounds: LossSettings = {"clip_low": call.clip_low_threshold or 0.0, "clip_high": high}
    match call.loss:
        case "cross_entropy":
            return Loss("cross_entropy")
        case "dro":
            return Loss("dro", {"dro_beta": call.beta})
        case "importance_sampling" | "ppo":
            return Loss("ppo", bounds)
        case "cispo":
            return Loss("cispo", bounds)
        case "gspo":
            return Loss("ppo", bounds | {"ratio_level": "sequence_token"})
        case "dppo":
            return Loss("dppo", {**call.other_settings})
        case "dpo":
            return Loss("dpo", {"dpo_beta": call.beta, **call.other_settings})
