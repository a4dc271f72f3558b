"""Attention over the KV cache in plain torch. Blocks of queries of similar size are batched in one call."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from arbor.modeling.attention import Attention, ScoreSettings, additive_mask, softmax_with_sinks
from arbor.modeling.blocks import Block, Costs, cut_into_blocks
from arbor.modeling.tensors import padded_size, send

_COSTS = Costs(key=6, block=100)
_COST_OF_A_CALL = 3000
# The most keys that one attention call takes, which bounds the copy that is gathered for it.
_MAX_STACK_KEYS = 2**15


@dataclass(frozen=True)
class _Stack:
    """One batched attention call: indices of [blocks, queries] and [blocks, keys], padded, and a mask."""

    rows: Tensor
    slots: Tensor
    # The additive mask has the shape [blocks, 1, queries, 1, keys].
    mask: Tensor


@dataclass(frozen=True)
class _StackPlan:
    stacks: list[_Stack]
    # For each token of the pass, the index of its result in all attention calls' concatenated outputs.
    places: Tensor


class CachedAttention(Attention[_StackPlan]):
    def plan(self, window: int | None, like: Tensor) -> _StackPlan:
        # Sorting sequences by their KV cache indices puts those with a common prefix next to each other.
        order = sorted(range(len(self.branches)), key=lambda index: self.branches[index].path.tobytes())
        blocks = cut_into_blocks([self.branches[index] for index in order], _COSTS)
        bounds = np.cumsum([0, *(branch.fresh for branch in self.branches)])
        in_order = np.concatenate([np.arange(bounds[index], bounds[index + 1]) for index in order])
        starts = np.cumsum([block.queries for block in blocks])[:-1]
        tokens = dict(zip(blocks, np.split(in_order, starts), strict=True))
        stacks, places, filled = [], np.empty(len(in_order), np.int64), 0
        for members in _group_into_stacks(blocks):
            reads = [block.visibility(window) for block in members]
            count = padded_size(len(members), like.device)
            queries = padded_size(max(block.queries for block in members), like.device)
            keys = padded_size(max(len(slots) for slots, _ in reads), like.device)
            rows = np.zeros((count, queries), np.int64)
            # Padding blocks read a KV cache entry that is known to be written. Their outputs are dropped.
            slots = np.full((count, keys), reads[0][0][0], np.int64)
            visible = np.ones((count, queries, keys), np.bool_)
            for index, (block, (read, last)) in enumerate(zip(members, reads, strict=True)):
                own = tokens[block]
                places[own] = filled + index * queries + np.arange(block.queries)
                # Padding repeats the block's own indices, since unwritten KV cache entries may hold NaN.
                rows[index], slots[index] = np.resize(own, queries), np.resize(read, keys)
                visible[index, :, len(read) :] = False
                visible[index, : block.queries, len(read) - last.shape[1] : len(read)] = last
            filled += count * queries
            mask = additive_mask(visible[:, None, :, None], like)
            stacks.append(_Stack(send(rows, like.device), send(slots, like.device), mask))
        # Tokens of padding at the end of the pass get the output of the last real token.
        return _StackPlan(stacks, send(np.pad(places, (0, len(like) - len(places)), "edge"), like.device))

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreSettings, plan: _StackPlan
    ) -> Tensor:
        heads, outputs = key.shape[1], []
        for stack in plan.stacks:
            # Query heads that share a key head are treated as extra queries of that one head.
            queries = _gather(query, stack.rows).unflatten(2, (heads, -1)).transpose(1, 2).flatten(2, 3)
            keys, values = (_gather(tensor, stack.slots).transpose(1, 2) for tensor in (key, value))
            mask = stack.mask.expand(-1, -1, -1, query.shape[1] // heads, -1).flatten(2, 3)
            if scoring.cap or scoring.sinks is not None:  # torch's kernel has no cap and no sinks.
                scores = scoring.capped(queries.float() @ keys.float().mT * scoring.scale) + mask
                if (sinks := scoring.sinks) is not None:
                    sinks = sinks.view(heads, -1).repeat(1, stack.rows.shape[1])[..., None]
                output = softmax_with_sinks(scores, sinks)[0].to(values.dtype) @ values
            else:
                output = scaled_dot_product_attention(queries, keys, values, mask, scale=scoring.scale)
            outputs.append(
                output.unflatten(2, (stack.rows.shape[1], -1))
                .transpose(1, 2)
                .reshape(-1, query.shape[1], value.shape[2])
            )
        return torch.cat(outputs).index_select(0, plan.places)


def _gather(tensor: Tensor, indices: Tensor) -> Tensor:
    return tensor.index_select(0, indices.view(-1)).view(*indices.shape, *tensor.shape[1:])


def _group_into_stacks(blocks: list[Block]) -> list[list[Block]]:
    """Batch blocks of queries into attention calls, wherever padding costs less than an extra call."""
    stacks: list[list[Block]] = []
    queries = keys = 0
    for block in sorted(blocks, key=lambda block: -block.keys):
        size = len(stacks[-1]) if stacks else 0
        together = (size + 1) * _COSTS.of(max(queries, block.queries), keys)
        apart = size * _COSTS.of(queries, keys) + _COSTS.of(block.queries, block.keys) + _COST_OF_A_CALL
        if stacks and together <= apart and (size + 1) * keys <= _MAX_STACK_KEYS:
            stacks[-1].append(block)
            queries = max(queries, block.queries)
        else:
            stacks.append([block])
            queries, keys = block.queries, block.keys
    return stacks
