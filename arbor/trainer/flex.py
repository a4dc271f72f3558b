"""Tree attention through FlexAttention's block-sparse kernel, for training on CUDA."""

import functools
from typing import Any

import numpy as np
import torch
import torch._functorch.config
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from arbor.modeling.attention import Attention, TreeAttention
from arbor.modeling.model import PROBE_BRANCHES, PROBE_TOKENS, LanguageModel
from arbor.modeling.tensors import send

TILE = 128


@functools.cache
def _kernel() -> Any:
    # Past this limit, torch would silently compute the whole matrix of scores.
    torch._dynamo.config.recompile_limit = 256
    # Otherwise the backward pass overwrites what it needs, and float16 may have to do it twice.
    torch._functorch.config.donated_buffer = False
    return torch.compile(flex_attention, dynamic=True)


class FlexTreeAttention(Attention[BlockMask]):
    """The row must be in depth-first order. A token is then seen by those from it to its last descendant."""

    def plan(self, window: int | None, like: Tensor) -> BlockMask:
        # Whole tiles, and more than one, keep to one variant of the kernel. Padding sees only itself.
        size = TILE * max(2, -(-len(self.positions) // TILE))
        depth, last = np.pad(self.positions, (0, size - len(self.positions))), np.arange(size)
        for branch in self.branches:
            last[branch.path] = branch.path[-1]
        # The greatest depth from which each token is seen.
        reach = depth + (window or size) - 1

        def bounds(values: NDArray[np.int64]) -> tuple[Any, Any]:
            return values.reshape(-1, TILE).min(1), values.reshape(-1, TILE).max(1)

        # Rows are tiles of queries, and columns tiles of keys.
        (first, final), (shallowest, deepest) = bounds(np.arange(size)), bounds(depth)
        (least_last, most_last), (least_reach, most_reach) = bounds(last), bounds(reach)
        some = (first <= first[:, None]) & (first[:, None] <= most_last) & (shallowest[:, None] <= most_reach)
        every = (first < first[:, None]) & (final[:, None] <= least_last) & (deepest[:, None] <= least_reach)

        def listed(tiles: NDArray[np.bool_]) -> list[Tensor]:
            parts = tiles.sum(1), np.argsort(~tiles, axis=1, kind="stable")
            return [send(part, like.device, torch.int32)[None, None] for part in parts]

        depths, lasts, reaches = (send(values, like.device, torch.int32) for values in (depth, last, reach))

        def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return (key <= query) & (query <= lasts[key]) & (depths[query] <= reaches[key])

        counts, tiles, full_counts, full_tiles = *listed(some & ~every), *listed(every)
        return BlockMask.from_kv_blocks(counts, tiles, full_counts, full_tiles, TILE, sees)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float, plan: BlockMask) -> Tensor:
        padding = (0, 0, 0, 0, 0, plan.shape[-1] - len(query))
        padded = (pad(tensor, padding).transpose(0, 1)[None] for tensor in (query, key, value))
        output: Tensor = _kernel()(*padded, block_mask=plan, scale=scale, enable_gqa=True)
        return output.squeeze(0).transpose(0, 1)[: len(query)]


class _Comparison(TreeAttention):
    """Gives what the plain kernel gives, and tries the other on the same inputs."""

    fault: str | None = None

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        expected = super().__call__(query, key, value, scale, window)
        if not self.fault:
            try:
                with torch.enable_grad():
                    inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
                    output = FlexTreeAttention(self.branches)(inputs[0], inputs[1], inputs[2], scale, window)
                    output.sum().backward()
                if not (output - expected).float().norm() <= 0.1 * expected.float().norm():
                    self.fault = "it computes something else"
            except Exception as error:
                self.fault = str(error) or repr(error)
        return expected


@torch.no_grad()
def fault_of_flex(model: LanguageModel) -> str | None:
    """Why the kernel cannot train this model here, if so."""
    comparison = _Comparison(PROBE_BRANCHES)
    model.run(lambda: model.tree_states(PROBE_TOKENS, comparison))
    return comparison.fault
