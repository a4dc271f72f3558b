"""What a pass of the trainer costs. The planner chooses by the rules that the trainer follows."""

import math

# 64 MiB in fp32. A CPU gains nothing from more.
_LEAST_LOGITS = 2**24
_MOST_LOGITS = 2**28
_LOGITS_PER_TOKEN = 2**15


def logits_per_chunk(device: str, micro_batch_tokens: int) -> int:
    """A GPU waits for Python unless chunks are large, so they grow with the memory that a step has."""
    wanted = micro_batch_tokens * _LOGITS_PER_TOKEN if device == "cuda" else 0
    return min(max(wanted, _LEAST_LOGITS), _MOST_LOGITS)


def pass_time(tokens: int, overhead_tokens: int) -> float:
    """In the time that the device takes for a token. Python's time mostly overlaps the device's."""
    return math.hypot(tokens, overhead_tokens)


def recomputed_share(tokens: int, held_tokens: int, saved_by_checkpointing: float) -> float:
    """The share of the layers to checkpoint, for `tokens` to fit in the room of `held_tokens`."""
    return min(1, (1 - held_tokens / tokens) / saved_by_checkpointing) if tokens > held_tokens else 0
