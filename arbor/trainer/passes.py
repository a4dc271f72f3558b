"""A rank's pass over a batch. It pauses between micro-batches, so that policies can take turns."""

import gc
from collections import defaultdict
from collections.abc import Generator
from contextlib import nullcontext
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from arbor.protocol.messages import Call, Forward, ForwardBackward, Item, Result
from arbor.trainer.losses import LossInputs, compute_loss
from arbor.trainer.memory import is_out_of_memory, thriftier
from arbor.trainer.packing import micro_batches
from arbor.trainer.policies import Policy, set_gradient_checkpointing
from arbor.trainer.scoring import score
from arbor.trainer.sharding import most

Pass = Generator[None, None, Result]

# Keeps a rank in step with the others. Its scores are dropped.
_FILLER = Call([0, 0, 0, 0], [0])


def pass_within_memory(
    policy: Policy, operation: Forward | ForwardBackward, batch: list[Item], rank: int, ranks: int
) -> Pass:
    """Ranks shrink by themselves, since a rank's share of the batch does not depend on its settings.

    Those of a sharded model cannot, with the others in the middle of a collective.
    """
    cut, warnings = partial(micro_batches, batch, rank=rank, ranks=ranks), list[str]()
    while True:
        try:
            with policy.optimizer.accumulating() if isinstance(operation, ForwardBackward) else nullcontext():
                result = yield from _pass(policy, operation, batch, cut(policy.settings.micro_batch_tokens))
            return replace(result, warnings=warnings)
        except (RuntimeError, MemoryError) as error:
            if policy.base.sharded or not is_out_of_memory(error):
                raise
            policy.settings, warning = thriftier(policy.settings, cut, error)
            warnings = [warning]
        # Only here has the exception let go of the tensors.
        gc.collect()
        torch.cuda.empty_cache()


def _pass(
    policy: Policy, operation: Forward | ForwardBackward, batch: list[Item], cut: list[list[int]]
) -> Pass:
    logprobs: dict[int, Tensor] = {}
    totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=policy.base.device))
    if policy.base.sharded:
        cut = cut + [[]] * (most(len(cut), policy.base.device) - len(cut))
    for number, indices in enumerate(cut):
        if number:
            yield
        items = [batch[index] for index in indices]
        scored, sums = _compute(policy, operation, items)
        logprobs.update(zip(indices, scored.split([item.length for item in items]), strict=True))
        for name, amount in sums.items():
            totals[name] += amount
    # Reading a result waits for the device, so all micro-batches are queued first.
    return Result(
        {index: part.tolist() for index, part in logprobs.items()},
        {name: float(total) for name, total in totals.items()},
    )


def _compute(
    policy: Policy, operation: Forward | ForwardBackward, items: list[Item]
) -> tuple[Tensor, dict[str, Tensor | int]]:
    """One micro-batch. Another policy may have had the model since the last."""
    backward = isinstance(operation, ForwardBackward)
    model = policy.reference() if isinstance(operation, Forward) and operation.reference else policy.current()
    set_gradient_checkpointing(model, backward and policy.settings.gradient_checkpointing)
    calls = [call for item in items for call in item.calls]
    if policy.base.sharded:
        # Each pass through the layers is a collective, and a model without trees makes one for each call.
        least = 1 if model.takes_trees else most(len(calls), model.device)
        calls += [_FILLER] * (least - len(calls))
    with torch.set_grad_enabled(backward), policy.base.autocast():
        scores = model.run(lambda: score(model, calls))
    logprobs, entropies = (each[: sum(item.length for item in items)] for each in scores)
    if backward and not items:
        logprobs.sum().backward()
    if not (operation.loss and items):
        return logprobs.detach(), {}
    loss, sums = compute_loss(logprobs, LossInputs.of(items, model.device), operation.loss)
    if backward:
        loss.backward()
    sums |= {"loss": loss.detach(), "entropy": entropies.sum()}
    return logprobs.detach(), {**sums, "tokens": len(logprobs)}
