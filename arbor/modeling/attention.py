"""Attention over sequences merged into a prefix tree: each token sees only itself and its ancestors."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor

from arbor.modeling.blocks import MAX_BLOCK_QUERIES, Branch, Costs, Indices, cut_into_blocks
from arbor.modeling.tensors import send

Plan = TypeVar("Plan")


@dataclass(frozen=True)
class ScoreSettings:
    """How a layer turns the products of its queries and keys into weights."""

    scale: float
    # The size of a sliding window: how many of the latest tokens a token sees, itself included.
    window: int | None = None
    # Attention scores are squashed by tanh to stay within this bound, as in Gemma 2.
    cap: float | None = None
    # Attention sinks, as in gpt-oss: for each head, an extra score that takes weight from the real keys.
    sinks: Tensor | None = None

    def capped(self, scores: Tensor) -> Tensor:
        return (scores / self.cap).tanh() * self.cap if self.cap else scores


class Attention(ABC, Generic[Plan]):
    """One forward pass's attention. Its masks and indices (a `Plan`) are built once per window size."""

    def __init__(self, branches: list[Branch]) -> None:
        self.branches = branches
        self._plans: dict[int | None, Plan] = {}

    @cached_property
    def positions(self) -> Indices:
        return np.concatenate([branch.positions for branch in self.branches])

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreSettings) -> Tensor:
        """Attend from this pass's queries, [tokens, heads, dim], to the keys of this and earlier passes."""
        if scoring.window not in self._plans:
            self._plans[scoring.window] = self.plan(scoring.window, query)
        return self.attend(query, key, value, scoring, self._plans[scoring.window])

    @abstractmethod
    def plan(self, window: int | None, like: Tensor) -> Plan: ...

    @abstractmethod
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreSettings, plan: Plan
    ) -> Tensor: ...


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """A softmax over the keys and each row's sink, if any. Returns the keys' and the sinks' weights."""
    if sinks is None:
        return scores.softmax(-1), None
    weights = torch.cat([scores, sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)], -1).softmax(-1)
    return weights[..., :-1], weights[..., -1:]


def additive_mask(visible: Any, like: Tensor) -> Tensor:
    mask = np.where(np.ascontiguousarray(visible), np.float32(0), np.float32(-np.inf))
    return send(mask, like.device, like.dtype)


@dataclass(frozen=True)
class _Tile:
    """A block of queries that attend in one matmul: their rows, their keys' indices and their mask."""

    rows: slice
    slots: Tensor
    # The additive mask, [queries, 1, n], for the last n keys. Earlier keys are visible to all the queries.
    mask: Tensor

    def queries(self, tensor: Tensor) -> Tensor:
        """Cut this block's tokens from [key heads, tokens, query heads, dim], merging the middle axes."""
        return tensor[:, self.rows].flatten(1, 2)

    def scores(self, query: Tensor, key: Tensor, scoring: ScoreSettings, shift: Tensor | None) -> Tensor:
        if shift is None:
            return scoring.capped(
                torch.baddbmm(query.new_zeros(()), query, key.mT, beta=0, alpha=scoring.scale)
            )
        return torch.baddbmm(shift, query, key.mT, alpha=scoring.scale)

    def masked(self, scores: Tensor) -> Tensor:
        scores.unflatten(1, (len(self.mask), -1))[..., -self.mask.shape[-1] :].add_(self.mask)
        return scores

    def weights(
        self, scores: Tensor, sinks: Tensor | None, shift: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        if sinks is not None:
            sinks = sinks.view(len(scores), -1).repeat(1, len(self.mask))[..., None]
            sinks = sinks if shift is None else sinks + shift
        return softmax_with_sinks(self.masked(scores), sinks)


class TreeAttention(Attention[list[_Tile]]):
    """Training's attention by matrix products, which on a CPU in bf16 is twice as fast as torch's own."""

    def plan(self, window: int | None, like: Tensor) -> list[_Tile]:
        tiles, row = [], 0
        # A block's scores grow with its keys, so a pass that continues a far longer text has smaller blocks.
        own_share = len(self.positions) / (1 + self.positions.max())
        queries = int(MAX_BLOCK_QUERIES * np.clip(4 * own_share, 0.25, 1))
        for block in cut_into_blocks(self.branches, Costs(key=16, block=8192), queries):
            slots, visible = block.visibility(window)
            rows = slice(row, row + block.queries)
            row = rows.stop
            tiles.append(_Tile(rows, send(slots, like.device), additive_mask(visible[:, None], like)))
        return tiles

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scoring: ScoreSettings, plan: list[_Tile]
    ) -> Tensor:
        grouped = query.unflatten(1, (key.shape[1], -1))
        by_head = (tensor.transpose(0, 1).contiguous() for tensor in (grouped, key, value))
        output: Tensor = _AttendByTiles.apply(*by_head, scoring.sinks, scoring, plan)  # type: ignore[no-untyped-call]
        return output.transpose(0, 1).flatten(1, 2)


class _AttendByTiles(torch.autograd.Function):
    """Attention whose backward pass computes the scores again, so that memory is linear in the tokens."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        scoring: ScoreSettings,
        tiles: list[_Tile],
    ) -> Tensor:
        parts, shifts = [], []
        for tile in tiles:
            queries, keys = tile.queries(query), key.index_select(1, tile.slots)
            shift = None
            if query.dtype != torch.float32 and not scoring.cap:
                # Scores are summed in fp32 and then rounded to 16 bits. Shifting each row's highest score to
                # about zero before the rounding keeps the digits that matter.
                shift = -tile.masked(tile.scores(queries, keys, scoring, None)).amax(-1, keepdim=True)
            weights, _ = tile.weights(tile.scores(queries, keys, scoring, shift), sinks, shift)
            parts.append(weights @ value.index_select(1, tile.slots))
            shifts.append(shift)
        output: Tensor = torch.cat(parts, dim=1).unflatten(1, query.shape[1:3])
        ctx.save_for_backward(query, key, value, sinks, output)
        ctx.scoring, ctx.tiles, ctx.shifts = scoring, tiles, shifts
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output = ctx.saved_tensors
        scoring = ctx.scoring
        d_output = d_output.contiguous()
        mean = (d_output.float() * output).sum(-1, keepdim=True).to(output.dtype)
        d_key, d_value = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (key, value))
        d_queries, sink_weights = [], []
        for tile, shift in zip(ctx.tiles, ctx.shifts, strict=True):
            queries, d_outputs = tile.queries(query), tile.queries(d_output)
            keys, values = key.index_select(1, tile.slots), value.index_select(1, tile.slots)
            scores = tile.scores(queries, keys, scoring, shift)
            d_scores = torch.baddbmm(-tile.queries(mean), d_outputs, values.mT)
            if scoring.cap:
                d_scores *= 1 - (scores / scoring.cap).square()
            weights, of_sinks = tile.weights(scores, sinks, shift)
            d_queries.append(d_scores.mul_(weights) @ keys)
            d_key.index_add_(1, tile.slots, (queries.mT @ d_scores).mT.float())
            d_value.index_add_(1, tile.slots, (d_outputs.mT @ weights).mT.float())
            if of_sinks is not None:
                sink_weights.append(
                    of_sinks.clone()
                )  # A view would keep all of these attention weights in memory.
        d_query = torch.cat(d_queries, dim=1).view_as(query)
        d_sinks = (
            -(torch.cat(sink_weights, dim=1).view_as(mean) * mean.float()).sum(1).flatten()
            if sink_weights
            else None
        )
        return d_query * scoring.scale, d_key * scoring.scale, d_value, d_sinks, None, None
