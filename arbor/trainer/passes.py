"""A rank's pass over a batch. It pauses between micro-batches, so that policies can share the trainer."""

import gc
from collections import defaultdict
from collections.abc import Generator
from contextlib import nullcontext
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from arbor.algorithms.losses import compute_loss
from arbor.modeling.model import LanguageModel
from arbor.modeling.tensors import empty_cache
from arbor.protocol.messages import Forward, ForwardBackward, Result, TrainingSequence, Turn
from arbor.trainer.float16 import scaled_backward
from arbor.trainer.loss_inputs import tokens_of
from arbor.trainer.memory import is_out_of_memory, with_less_memory
from arbor.trainer.packing import micro_batches
from arbor.trainer.policies import Policy, set_gradient_checkpointing
from arbor.trainer.scoring import score
from arbor.trainer.sharding import max_over_ranks

Pass = Generator[None, None, Result]

# Scored by a sharded rank that has less to do than the others, so that all join every collective.
_FILLER = Turn.of([0, 0, 0, 0], [0])


def pass_within_memory(
    policy: Policy, operation: Forward | ForwardBackward, batch: list[TrainingSequence], rank: int, ranks: int
) -> Pass:
    """A rank that runs out of memory tries again by itself, with smaller micro-batches.

    Its share of the batch stays the same, so the others need not know. The ranks of a sharded model
    cannot do so, since the others would be left waiting in a collective.
    """
    shared, warnings = _model_for(policy, operation).takes_trees, list[str]()
    cut = partial(micro_batches, batch, rank=rank, ranks=ranks, shares_prefixes=shared)
    while True:
        try:
            with policy.optimizer.accumulating() if isinstance(operation, ForwardBackward) else nullcontext():
                result = yield from _pass(policy, operation, batch, cut(policy.settings.micro_batch_tokens))
            return replace(result, warnings=warnings)
        except (RuntimeError, MemoryError) as error:
            if policy.base.sharded or not is_out_of_memory(error):
                raise
            policy.settings, warning = with_less_memory(policy.settings, cut, error)
            warnings = [warning]
        # Not in the `except` block, where the exception's traceback still holds the tensors.
        gc.collect()
        empty_cache(policy.base.device)


def _pass(
    policy: Policy, operation: Forward | ForwardBackward, batch: list[TrainingSequence], cut: list[list[int]]
) -> Pass:
    logprobs: dict[int, Tensor] = {}
    totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=policy.base.device))
    if policy.base.sharded:
        cut = cut + [[]] * (max_over_ranks(len(cut), policy.base.device) - len(cut))
    for number, indices in enumerate(cut):
        if number:
            yield
        sequences = [batch[index] for index in indices]
        scored, sums = _compute(policy, operation, sequences)
        logprobs.update(zip(indices, scored.split([sequence.length for sequence in sequences]), strict=True))
        for name, amount in sums.items():
            totals[name] += amount
    # Reading a result waits for the device, so all micro-batches are queued first.
    return Result(
        {index: part.cpu().numpy() for index, part in logprobs.items()},
        {name: float(total) for name, total in totals.items()},
    )


def _model_for(policy: Policy, operation: Forward | ForwardBackward) -> LanguageModel:
    return policy.model_of(operation.scorer if isinstance(operation, Forward) else "policy")


def _compute(
    policy: Policy, operation: Forward | ForwardBackward, sequences: list[TrainingSequence]
) -> tuple[Tensor, dict[str, Tensor | int]]:
    """One micro-batch. Another policy may have had the model since the last."""
    backward = isinstance(operation, ForwardBackward)
    model = _model_for(policy, operation)
    set_gradient_checkpointing(model, backward and policy.settings.gradient_checkpointing)
    model.fp32_head = policy.settings.fp32_head
    turns = [turn for sequence in sequences for turn in sequence.turns]
    if policy.base.sharded:
        # Each pass through the layers is a collective, and a model without trees makes one for each turn.
        least = 1 if model.takes_trees else max_over_ranks(len(turns), model.device)
        turns += [_FILLER] * (least - len(turns))
    with torch.set_grad_enabled(backward), policy.base.autocast():
        scores = model.run(lambda: score(model, turns, policy.grammars))
    logprobs, entropies = (each[: sum(sequence.length for sequence in sequences)] for each in scores)
    if backward and not sequences:
        logprobs.sum().backward()
    if not (operation.loss and sequences):
        return logprobs.detach(), {}
    loss, sums = compute_loss(tokens_of(sequences, logprobs), operation.loss)
    if backward and policy.base.dtype == torch.float16:
        scaled_backward(loss, logprobs, list(policy.parameters.values()))
    elif backward:
        loss.backward()
    sums |= {"loss": loss.detach(), "entropy": entropies.sum()}
    return logprobs.detach(), {**sums, "tokens": len(logprobs)}
