"""The memory and time of the trainer's forward and backward passes, also used in memory planning."""

import math

# The smallest chunk of logits, 64 MiB in fp32. A CPU gains nothing from larger chunks.
_LEAST_LOGITS = 2**24
_MOST_LOGITS = 2**28
_LOGITS_PER_TOKEN = 2**15
# A sequence is cut into parts of a micro-batch's size, but of no fewer tokens than this.
LEAST_PART_TOKENS = 32


def longest_pass(micro_batch_tokens: int) -> int:
    """The most tokens to compute at once. Up to here checkpointing is faster than cutting them into parts."""
    return 8 * max(micro_batch_tokens, LEAST_PART_TOKENS)


def logits_per_chunk(device: str, micro_batch_tokens: int) -> int:
    """How many logits to compute at once. A GPU idles on small chunks, so they grow with the micro-batch."""
    wanted = micro_batch_tokens * _LOGITS_PER_TOKEN if device == "cuda" else 0
    return min(max(wanted, _LEAST_LOGITS), _MOST_LOGITS)


def pass_time(tokens: int, overhead_tokens: int) -> float:
    """A forward pass's time, where one token takes 1. Python's overhead mostly overlaps the GPU's work."""
    return math.hypot(tokens, overhead_tokens)


def recomputed_share(tokens: int, held_tokens: int, saved_by_checkpointing: float) -> float:
    """The share of layers that need gradient checkpointing for `tokens` to fit where `held_tokens` would."""
    return min(1, (1 - held_tokens / tokens) / saved_by_checkpointing) if tokens > held_tokens else 0
