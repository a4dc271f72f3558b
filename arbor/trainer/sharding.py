"""A model whose weights are divided among the ranks by FSDP2, and tensors that may be so divided.

Every rank must make the same calls on such a model, in the same order.

accelerate does not wrap the model: it would shard the head apart, and ranks call the head unequally often.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from arbor.modeling.model import LanguageModel

T = TypeVar("T")


class _Root(nn.Module):
    """FSDP's root module, whose one call keeps embeddings and head gathered for a whole micro-batch."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


class ShardedModel(LanguageModel):
    def __init__(
        self, folder: Path, dtype: torch.dtype, device: torch.device, compute: torch.dtype, trained: bool
    ) -> None:
        # Loaded in its files' dtype, the model stays memory-mapped, so a machine's ranks share one copy of
        # all but the experts' weights.
        super().__init__(folder, None, torch.device("cpu"))
        self.dtype, self.device = dtype, device
        self._root: Any = _Root(self.module.requires_grad_(trained))
        mesh = init_device_mesh(device.type, (distributed.get_world_size(),))
        precision = MixedPrecisionPolicy(compute, reduce_dtype=torch.float32, cast_forward_inputs=False)
        for unit in [*reversed(self.layers), self._root]:
            for parameter in unit.parameters():
                if not isinstance(parameter, DTensor):
                    parameter.data = parameter.data.to(device, dtype)
            fully_shard(unit, mesh=mesh, mp_policy=precision)

    def run(self, compute: Callable[[], T]) -> T:
        result: T = self._root(compute)
        if not torch.is_grad_enabled():  # Otherwise FSDP's backward pass frees the gathered weights.
            self._root.reshard()
        return result

    @torch.no_grad()
    def assign(self, weights: dict[str, Tensor]) -> None:
        for name, tensor in self.module.state_dict().items():
            tensor.copy_(own_shard(weights[name], like=tensor))


def rank_and_ranks() -> tuple[int, int]:
    return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)


def is_first_rank() -> bool:
    return rank_and_ranks()[0] == 0


def unsharded(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The whole of a tensor. A sharded one is sent as `dtype`, and all ranks must call this for it."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        return tensor.to(dtype or tensor.dtype).full_tensor()  # type: ignore[attr-defined, no-any-return]
    return tensor


def gathered(tensor: Tensor, dtype: torch.dtype | None = None, on_rank: int = 0) -> Tensor:
    """The whole of a possibly sharded tensor, on the CPU of `on_rank`. All ranks must call this."""
    return unsharded(tensor, dtype).to("cpu" if rank_and_ranks()[0] == on_rank else "meta", dtype)


def own_shard(whole: Tensor, like: Tensor) -> Tensor:
    """This rank's shard of a whole tensor, divided among the ranks in the same way as `like`."""
    if not isinstance(like, DTensor) or not whole.ndim:
        return whole
    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).clone()


def from_all_ranks(own: T) -> list[T]:
    values = [own] * distributed.get_world_size()
    distributed.all_gather_object(values, own)
    return values
