"""The memory that a trainer takes, against the planner's figures, on random models of published shapes."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from pathlib import Path

import torch

from arbor.config.basics import GIB
from arbor.protocol.messages import (
    Adam,
    Create,
    Forward,
    ForwardBackward,
    Lora,
    Loss,
    OptimizerStep,
    TrainingSequence,
    Turn,
)
from arbor.protocol.tokens import floats
from arbor.runs.planning.trainer_memory import MicroBatches, TrainerMemory
from arbor.sampling.models.outline import outline_of
from scripts.check_gpu.card import Card
from scripts.check_gpu.features import rollout
from scripts.check_gpu.verdicts import require, require_no_fallback
from tests.training import NAME
from tests.watch import Watch

# What makes a published shape small enough for a CPU.
_SHRUNK = {"num_hidden_layers": 4, "vocab_size": 4096}


def memory(card: Card) -> None:
    """a pass keeps to the planner's estimate, and the trainer then gives the memory back"""
    _check_a_full_micro_batch(card, card.published("Qwen3-0.6B", **{} if card.is_gpu else _SHRUNK))


def memory_nf4(card: Card) -> None:
    """the same in 4 bits"""
    folder = card.published("Qwen3-4B") if card.is_gpu else card.published("Qwen3-0.6B", **_SHRUNK)
    _check_a_full_micro_batch(card, folder, quantization="nf4")


def memory_experts(card: Card) -> None:
    """the same with an adapter on the experts of two layers of Qwen3-30B-A3B"""
    changes = (
        {"num_hidden_layers": 2} if card.is_gpu else _SHRUNK | {"num_experts": 8, "num_experts_per_tok": 2}
    )
    adapter = {"target_modules": ["all-attention", "experts"]}
    _check_a_full_micro_batch(card, card.published("Qwen3-30B-A3B", **changes), lora_config=adapter)


def memory_long(card: Card) -> None:
    """the same with a rollout of 16 micro-batches, as planned and with all its keys in main memory"""
    folder, tokens = (
        card.published("Qwen3-0.6B", **{} if card.is_gpu else _SHRUNK),
        1024 if card.is_gpu else 192,
    )
    context = 16 * tokens
    plan = card.plan(outline_of(str(folder)), micro_batch_tokens=tokens, max_context_length=context)
    trainer, planned = plan.trainer, plan.micro_batches_beside(plan.workers)
    part = MicroBatches(tokens, True)
    # Without a GPU, main memory is the device's.
    for batches in [planned, replace(planned, tokens_on_device=0)] if card.is_gpu else [planned]:
        held = min(context, batches.tokens_on_device) if card.is_gpu else context
        print(f"  With the keys and values of {held:,} of {context:,} tokens on the device")
        keys = trainer.prefix_bytes(MicroBatches(tokens + held, True)) + trainer.reading_bytes(context)
        _check(card, folder, trainer, batches, rollout(context), trainer.step_bytes(part) + keys)


def _check_a_full_micro_batch(card: Card, folder: Path, **options: object) -> None:
    plan = card.plan(outline_of(str(folder)), **options)
    trainer, batches = plan.trainer, plan.micro_batches_beside(plan.workers)
    batch = [
        TrainingSequence([Turn.of([own] * 128, [5] * 128)], floats(1)) for own in range(batches.tokens // 256)
    ]
    _check(card, folder, trainer, batches, batch, trainer.step_bytes(batches))


def _check(
    card: Card,
    folder: Path,
    trainer: TrainerMemory,
    batches: MicroBatches,
    batch: list[TrainingSequence],
    step_bytes: float,
) -> None:
    gc.collect()  # An earlier rank's model is held in a reference cycle.
    torch.cuda.empty_cache()
    adapter, before = trainer.options.adapter, torch.cuda.memory_reserved()
    targets = None if adapter.target_modules == "all-linear" else adapter.target_modules
    rank = card.rank(folder, trainer.dtype, trainer.size.quantization)
    rank.perform(batches.applied_to(Create(NAME, Lora(adapter.r, adapter.lora_alpha, targets), 0, 1)), [])
    policy = rank.policies[NAME]
    module, matrices = policy.current().module, sum(each.nbytes for each in policy.parameters.values())
    weights = sum(each.nbytes for each in chain(module.parameters(), module.buffers())) + matrices
    planned_weights = trainer.base_model_bytes + 4 * trainer.adapter_parameters
    require("The weights and the adapter, as a share of the plan", weights / planned_weights, 0.995, 1.005)

    # The second backward pass is the first beside the optimizer's state.
    backward = ForwardBackward(NAME, Loss("cross_entropy"))
    operations = [backward, OptimizerStep(NAME, Adam(1e-5)), backward, Forward(NAME)]
    planned, kept = trainer.adapter_bytes - matrices + step_bytes, []
    with _limited(1.2 * planned) if card.is_gpu else _watched() as peak:
        for operation in operations:
            require_no_fallback(rank.perform(operation, batch).warnings)
            kept.append(torch.cuda.memory_reserved() - before)
    require(f"The peak beyond them in {batches}, as a share of the plan", peak() / planned, 0.3, 1.1)
    if card.is_gpu:
        require("GiB beyond the plan between operations", (max(kept) - trainer.resident_bytes) / GIB, -2, 0)


@contextmanager
def _limited(room: float) -> Iterator[Callable[[], int]]:
    """Gives the peak of the block's new tensors on the GPU. With the gaps among them, they must fit `room`.

    What torch reserves is no measure, since it reuses memory thriftily only once it has to.
    """
    before, total = torch.cuda.memory_allocated(), torch.cuda.mem_get_info()[1]
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.set_per_process_memory_fraction(min(1.0, (torch.cuda.memory_reserved() + room) / total))
    yield lambda: torch.cuda.max_memory_allocated() - before
    torch.cuda.set_per_process_memory_fraction(1.0)


@contextmanager
def _watched() -> Iterator[Callable[[], int]]:
    """Gives the peak of the block's new tensors on a device that keeps no count."""
    with Watch() as watch:
        yield lambda: watch.peak
