"""Settings with which the trainer tries a pass again after running out of memory."""

from collections.abc import Callable

import torch
from msgspec.structs import replace

from arbor.protocol.messages import Create
from arbor.trainer.packing import Packing

# Texts that show a lack of memory, for which the CPU's and MPS's allocators raise a plain RuntimeError.
_OUT_OF_MEMORY_TEXTS = ("can't allocate memory", "not enough memory", "out of memory", "bad_alloc")


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in _OUT_OF_MEMORY_TEXTS
    )


def with_less_memory(
    settings: Create, pack: Callable[[Create], Packing], error: Exception
) -> tuple[Create, str]:
    """Settings that give the same gradient in less memory, and a warning that tells the user of them."""
    budget, failed = settings.micro_batch_tokens, pack(settings)
    while budget and pack(replace(settings, micro_batch_tokens=budget)).micro_batches == failed.micro_batches:
        budget //= 2
    if settings.gradient_checkpointing and any(span.first < span.last for span in failed.pieces):
        # With checkpointing on, keys and values kept for later micro-batches dominate, so they are not kept.
        settings = replace(settings, holds_prefixes=False)
    elif budget:
        settings = replace(
            settings, micro_batch_tokens=budget, held_tokens=min(budget, settings.held_tokens // 2)
        )
    elif not settings.gradient_checkpointing:
        settings = replace(settings, gradient_checkpointing=True)
    else:
        raise MemoryError(f"a single rollout does not fit; lower max_context_length ({error})") from error
    warning = (
        f"the trainer ran out of memory, and goes on with micro_batch_tokens {settings.micro_batch_tokens}"
    )
    if settings.gradient_checkpointing:
        warning += " and gradient checkpointing"
    if not settings.holds_prefixes:
        warning += ", computing shared prefixes again in each micro-batch"
    return settings, warning
