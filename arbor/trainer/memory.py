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
    failed = pack(settings)
    smaller = _with_smaller_passes(settings, lambda each: _passes(pack(each)) != _passes(failed))
    if settings.tokens_on_device != 0 and any(span.is_part for span in failed.pieces):
        settings = replace(settings, tokens_on_device=0)
    elif settings.gradient_checkpointing and any(s.is_prefix and not s.is_part for s in failed.pieces):
        # With checkpointing on, keys and values kept for later micro-batches dominate, so they are not kept.
        settings = replace(settings, holds_prefixes=False)
    elif smaller:
        settings = smaller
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
    if settings.tokens_on_device == 0:
        warning += ", keeping long rollouts' keys and values in main memory"
    return settings, warning


def _with_smaller_passes(settings: Create, differs: Callable[[Create], bool]) -> Create | None:
    """Halve the micro-batches until that changes the passes. None if nothing does."""
    budget, held = settings.micro_batch_tokens, settings.held_tokens // 2
    while budget := budget // 2:
        longest = settings.longest_pass * budget // settings.micro_batch_tokens
        smaller = replace(
            settings, micro_batch_tokens=budget, held_tokens=min(budget, held), longest_pass=longest
        )
        if differs(smaller):
            return smaller
    return None


def _passes(packing: Packing) -> tuple[object, ...]:
    return packing.micro_batches, {span for span in packing.pieces if span.is_part}
