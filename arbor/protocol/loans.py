"""What a built-in worker tells a trainer on its device, so that both compute with one copy of the weights."""

from msgspec import Struct


class Place(Struct):
    """Where a tensor lies in a block of memory."""

    offset: int
    dtype: str
    shape: tuple[int, ...]


class Loan(Struct):
    # The block's file, or on a GPU its IPC handle as torch's `_share_cuda_` gives it.
    handle: str | tuple[int, bytes, int, int, bytes, int, bytes | None, bool]
    size: int
    places: dict[str, Place]
    # What the lender's proof found: whether the model takes trees, and whether it has recurrent layers.
    proven: tuple[bool, bool]
