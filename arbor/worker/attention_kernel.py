"""Attention in Triton that reads the cache through a table of slots. It serves prefill and decoding alike.

A Triton program takes one *tile*: consecutive tokens of one sequence, with all the query heads of one key
head. A decoding tile has a single token, so its keys are split among several programs to fill the device.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from arbor.modeling.attention import ScoreSettings

_MOST_SPLITS = 16
_PROGRAMS_TO_FILL_A_GPU = 512
# The smallest side of a matrix that `tl.dot` accepts.
_LEAST_SIDE = 16
_NO_WINDOW = 2**30


@triton.jit(
    do_not_specialize=["window", "table_width"], do_not_specialize_on_alignment=["lanes", "positions"]
)
def _attend(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, sinks: tl.tensor,
    table: tl.tensor, lanes: tl.tensor, positions: tl.tensor, bounds: tl.tensor,
    outputs: tl.tensor, totals: tl.tensor,
    scale: tl.tensor, cap: tl.tensor, window: tl.tensor, table_width: tl.tensor,
    KEY_HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Write attention to `outputs`, [tokens, heads, splits, size], and each log-sum-exp to `totals`."""
    tile, key_head, split, splits = tl.program_id(0), tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    first = tl.load(bounds + tile)
    count = (tl.load(bounds + tile + 1) - first).to(tl.int32)
    slots = table + tl.load(lanes + first) * table_width
    position = tl.load(positions + first).to(tl.int32)

    # Each row of this program's matrices is one query head of one token.
    token, head = tl.arange(0, ROWS) // GROUP, key_head * GROUP + tl.arange(0, ROWS) % GROUP
    rows, real = (first + token) * (KEY_HEADS * GROUP) + head, token < count
    key_columns, value_columns = tl.arange(0, KEY_WIDTH)[None, :], tl.arange(0, VALUE_WIDTH)[None, :]
    in_key, in_value = key_columns < KEY_SIZE, value_columns < VALUE_SIZE
    query = tl.load(queries + rows[:, None] * KEY_SIZE + key_columns, real[:, None] & in_key, 0.0)

    # An online softmax: each row keeps its highest score so far, and the sum of its weights.
    highest, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if sinks is not None:
        highest = tl.where(split == 0, tl.load(sinks + head).to(tl.float32), highest)
        total += tl.where(split == 0, 1.0, 0.0)
    output = tl.zeros([ROWS, VALUE_WIDTH], tl.float32)

    oldest, end = tl.maximum(position + 1 - window, 0), position + count
    share = tl.cdiv(tl.cdiv(end - oldest, splits), BLOCK) * BLOCK
    begin = oldest + split * share
    end = tl.minimum(end, begin + share)
    for start in range(begin, end, BLOCK):
        places = start + tl.arange(0, BLOCK)
        # Reads past the sequence's end are masked, since an unwritten slot of the cache may hold NaN.
        read = places < end
        heads = (tl.load(slots + places, read, 0).to(tl.int64) * KEY_HEADS + key_head)[:, None]
        key = tl.load(keys + heads * KEY_SIZE + key_columns, read[:, None] & in_key, 0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if cap is not None:
            scores = cap * (2 * tl.sigmoid(2 * scores / cap) - 1)  # cap * tanh(scores / cap)
        distance = (position + token)[:, None] - places[None, :]
        scores = tl.where(read[None, :] & (distance >= 0) & (distance < window), scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        value = tl.load(values + heads * VALUE_SIZE + value_columns, read[:, None] & in_value, 0.0)
        output = tl.dot(weights.to(value.dtype), value, output * decay[:, None], input_precision="ieee")
        highest, total = higher, total * decay + tl.sum(weights, 1)

    total, parts = tl.maximum(total, 1e-30), rows * splits + split
    output /= total[:, None]
    tl.store(outputs + parts[:, None] * VALUE_SIZE + value_columns, output, real[:, None] & in_value)
    if totals is not None:
        tl.store(totals + parts, highest + tl.log(total), real)


@triton.jit(do_not_specialize=["splits"])
def _join(
    parts: tl.tensor, totals: tl.tensor, outputs: tl.tensor, splits: tl.tensor,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, MOST_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Combine the outputs of programs that split a token's keys, each by its share of the softmax."""
    row, split, columns = tl.program_id(0), tl.arange(0, MOST_SPLITS), tl.arange(0, WIDTH)
    own, real = row * splits + split, split < splits
    logs = tl.load(totals + own, real, float("-inf"))
    weights = tl.exp(logs - tl.max(logs, 0))
    values = tl.load(
        parts + own[:, None] * SIZE + columns[None, :], real[:, None] & (columns < SIZE)[None, :], 0.0
    )
    joined = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(outputs + row * SIZE + columns, joined, columns < SIZE)


@dataclass(frozen=True)
class Tiles:
    # [running sequences, positions]: where each token's keys and values are in the KV cache.
    table: Tensor
    # For each token of the pass, its sequence's row in `table`, and its position in that sequence.
    lanes: Tensor
    positions: Tensor
    # Where each tile (the tokens of one Triton program) starts in the pass, followed by the last one's end.
    bounds: Tensor
    # The most tokens that one Triton program handles, which is 1 in decoding.
    tokens: int


def tokens_per_tile(query: Tensor, key: Tensor) -> int:
    """How many prompt tokens one Triton program takes: as many as fit its registers."""
    numbers = 2**14 if _has_tensor_cores(query) else 2**11
    rows = min(max(numbers // _width(query.shape[2]), _LEAST_SIDE), 128)
    return max(1, rows // (query.shape[1] // key.shape[1]))


def attend(query: Tensor, keys: Tensor, values: Tensor, scoring: ScoreSettings, tiles: Tiles) -> Tensor:
    """Attend from queries, [tokens, heads, size], to the cache, [slots, key heads, size]."""
    (tokens, heads, key_size), (_, key_heads, value_size) = query.shape, values.shape
    count, group = len(tiles.bounds) - 1, heads // key_heads
    parts = output = query.new_empty(tokens, heads, value_size)
    splits, totals = 1, None
    # Decoding always splits the keys among programs, so the one variant tested at load serves every batch.
    if tiles.tokens == 1:
        splits = min(max(_PROGRAMS_TO_FILL_A_GPU // (count * key_heads), 1), _MOST_SPLITS)
        parts = query.new_empty(tokens, heads, splits, value_size, dtype=torch.float32)
        totals = parts.new_empty(tokens, heads, splits)

    rows, key_width, value_width = _width(tiles.tokens * group), _width(key_size), _width(value_size)
    # The block of keys is sized so that the keys and values being loaded fit in shared memory.
    numbers = 2**14 if _has_tensor_cores(query) else 2**13
    block = min(max(numbers // (2 * max(key_width, value_width)), _LEAST_SIDE), 64)
    _attend[count, key_heads, splits](
        query.contiguous(), keys, values, scoring.sinks,
        tiles.table, tiles.lanes, tiles.positions, tiles.bounds,
        parts, totals,
        scoring.scale, scoring.cap, scoring.window or _NO_WINDOW, tiles.table.shape[1],
        key_heads, group, key_size, value_size, rows, block, key_width, value_width,
        num_warps=8 if rows * value_width >= 2**14 else 4,
    )  # fmt: skip
    if totals is not None:
        _join[tokens * heads,](parts, totals, output, splits, value_size, value_width, _MOST_SPLITS)
    return output


def _has_tensor_cores(query: Tensor) -> bool:
    """Whether Triton uses tensor cores, judged by dtype: Arbor picks float16 only on GPUs before Ampere."""
    return query.dtype == torch.bfloat16


def _width(size: int) -> int:
    """Round a size up to a power of two, which Triton requires of the sides of its blocks."""
    return max(_LEAST_SIDE, 1 << (size - 1).bit_length())
