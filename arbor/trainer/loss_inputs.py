"""Putting a micro-batch's values on the device, in the form that the losses take."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from arbor.algorithms.losses import Tokens
from arbor.modeling.tensors import send
from arbor.protocol.messages import TrainingSequence
from arbor.protocol.tokens import Floats


def tokens_of(sequences: list[TrainingSequence], logprobs: Tensor) -> Tokens:
    lengths = [sequence.length for sequence in sequences]

    def per_token(values: Iterable[float | Floats | None], default: float = math.nan) -> Tensor:
        pairs = zip(values, lengths, strict=True)
        rows = [np.full(length, default if value is None else value) for value, length in pairs]
        return send(np.concatenate(rows), logprobs.device, torch.float32)

    old = per_token(sequence.old_logprobs for sequence in sequences)
    return Tokens(
        logprobs=logprobs,
        old_logprobs=torch.where(old.isnan(), logprobs.detach(), old),
        sampler_logprobs=per_token(sequence.sampler_logprobs for sequence in sequences),
        reference_logprobs=per_token(sequence.reference_logprobs for sequence in sequences),
        teacher_logprobs=per_token(sequence.teacher_logprobs for sequence in sequences),
        advantages=per_token((sequence.advantages for sequence in sequences), default=0),
        weights=per_token(sequence.weight for sequence in sequences),
        sequence=send(np.repeat(np.arange(len(sequences)), lengths), logprobs.device),
        ratio_mask=per_token((sequence.ratio_mask for sequence in sequences), default=1),
    )
