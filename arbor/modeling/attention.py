"""Attention over a tree of tokens: each token sees its ancestors and nothing else."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from arbor.modeling.blocks import Branch, Costs, cut_into_blocks
from arbor.modeling.tensors import send

Plan = TypeVar("Plan")


class Attention(ABC, Generic[Plan]):
    """The attention of one forward pass. Layers with the same window share a plan."""

    def __init__(self, branches: list[Branch]) -> None:
        self.branches = branches
        self.positions = np.concatenate([branch.positions for branch in branches])
        self._plans: dict[int | None, Plan] = {}

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """All tensors are [tokens, heads, dim]."""
        if window not in self._plans:
            self._plans[window] = self.plan(window, value)
        query, key = query.to(value.dtype), key.to(value.dtype)
        return self.attend(query, key, value, scale or query.shape[-1] ** -0.5, self._plans[window])

    @abstractmethod
    def plan(self, window: int | None, like: Tensor) -> Plan: ...

    @abstractmethod
    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, plan: Plan) -> Tensor: ...


def tree_attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree: Attention[Any],
    windows: list[int | None],
    scaling: float | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    """The function that transformers' attention layers call, with [1, heads, tokens, dim] tensors."""
    if attention_mask is not None or any(extras.get(name) is not None for name in ("softcap", "s_aux")):
        raise NotImplementedError("its attention changes the scores in a way of its own")
    layer: Any = module
    query, key, value = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    return tree(query, key, value, scaling, windows[layer.layer_idx]).unsqueeze(0), None


def additive_mask(visible: Any, like: Tensor) -> Tensor:
    mask = np.where(np.ascontiguousarray(visible), np.float32(0), np.float32(-np.inf))
    return send(mask, like.device, like.dtype)


@dataclass(frozen=True)
class _Tile:
    """A block, on the device."""

    rows: slice
    slots: Tensor
    # For the last of the slots: [queries, 1, some].
    mask: Tensor

    def queries(self, tensor: Tensor) -> Tensor:
        """From [key heads, tokens, group, dim]. The heads of a group are more queries of its key head."""
        return tensor[:, self.rows].flatten(1, 2)

    def scores(self, query: Tensor, key: Tensor, scale: float, shift: Tensor | None = None) -> Tensor:
        if shift is None:
            scores = torch.baddbmm(query.new_zeros(()), query, key.mT, beta=0, alpha=scale)
        else:
            scores = torch.baddbmm(shift, query, key.mT, alpha=scale)
        scores.unflatten(1, (len(self.mask), -1))[..., -self.mask.shape[-1] :].add_(self.mask)
        return scores


class TreeAttention(Attention[list[_Tile]]):
    """For training, by plain matrix products. On a CPU in bf16 they are twice as fast as torch's kernel."""

    def plan(self, window: int | None, like: Tensor) -> list[_Tile]:
        tiles, row = [], 0
        for block in cut_into_blocks(self.branches, Costs(key=16, block=8192)):
            slots, visible = block.visibility(window)
            rows = slice(row, row := row + block.queries)
            tiles.append(_Tile(rows, send(slots, like.device), additive_mask(visible[:, None], like)))
        return tiles

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, plan: list[_Tile]) -> Tensor:
        grouped = query.unflatten(1, (key.shape[1], -1))
        by_head = (tensor.transpose(0, 1).contiguous() for tensor in (grouped, key, value))
        output: Tensor = _AttendByTiles.apply(*by_head, scale, plan)  # type: ignore[no-untyped-call]
        return output.transpose(0, 1).flatten(1, 2)


class _AttendByTiles(torch.autograd.Function):
    """Keeps no scores for the backward pass, so memory is linear in the row."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, tiles: list[_Tile]
    ) -> Tensor:
        parts, shifts = [], []
        for tile in tiles:
            queries, keys = tile.queries(query), key.index_select(1, tile.slots)
            scores, shift = tile.scores(queries, keys, scale), None
            if scores.dtype != torch.float32:
                # Products are summed in fp32 and then rounded. Shifted to lie near zero, the
                # highest scores keep their digits.
                shift = -scores.amax(-1, keepdim=True)
                scores = tile.scores(queries, keys, scale, shift)
            parts.append(scores.softmax(-1) @ value.index_select(1, tile.slots))
            shifts.append(shift)
        output: Tensor = torch.cat(parts, dim=1).unflatten(1, query.shape[1:3])
        ctx.save_for_backward(query, key, value, output)
        ctx.scale, ctx.tiles, ctx.shifts = scale, tiles, shifts
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output = ctx.saved_tensors
        d_output = d_output.contiguous()
        mean = (d_output.float() * output).sum(-1, keepdim=True).to(output.dtype)
        d_key, d_value = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (key, value))
        d_queries = []
        for tile, shift in zip(ctx.tiles, ctx.shifts, strict=True):
            queries, d_outputs = tile.queries(query), tile.queries(d_output)
            keys, values = key.index_select(1, tile.slots), value.index_select(1, tile.slots)
            weights = tile.scores(queries, keys, ctx.scale, shift).softmax(-1)
            d_scores = torch.baddbmm(-tile.queries(mean), d_outputs, values.mT).mul_(weights)
            d_queries.append(d_scores @ keys)
            d_key.index_add_(1, tile.slots, (queries.mT @ d_scores).mT.float())
            d_value.index_add_(1, tile.slots, (d_outputs.mT @ weights).mT.float())
        d_query = torch.cat(d_queries, dim=1).view_as(query)
        return d_query * ctx.scale, d_key * ctx.scale, d_value, None, None
