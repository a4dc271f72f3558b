"""AdamW over a policy's parameters, with gradients summed across ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from arbor.protocol.messages import Adam
from arbor.trainer.sharding import gathered, is_first_rank, own_shard


class Optimizer:
    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        # As in transformers, weight decay applies to matrices, and not to biases and norms.
        matrices = {name: parameter for name, parameter in parameters.items() if parameter.ndim > 1}
        vectors = {name: parameter for name, parameter in parameters.items() if name not in matrices}
        self._parameters = matrices | vectors
        groups = [{"params": list(group.values())} for group in (matrices, vectors)]
        self._adamw = torch.optim.AdamW(groups, fused=True)
        self._allocate_gradient(list(parameters.values()))

    def _allocate_gradient(self, parameters: list[nn.Parameter]) -> None:
        # All gradients are views of one buffer, so that a single all-reduce sums them, and a rank that
        # computed nothing takes part with zeros.
        sizes = [parameter.numel() for parameter in parameters]
        self._gradient = parameters[0].new_zeros(sum(sizes))
        for parameter, view in zip(parameters, self._gradient.split(sizes), strict=True):
            parameter.grad = view.view_as(parameter)
        self._holds_gradient = False

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """If the `with` block raises, the gradient is restored, so that its pass can be tried again."""
        before = self._gradient.to("cpu", copy=True) if self._holds_gradient else torch.zeros(())
        try:
            yield
        except Exception:
            self._gradient.copy_(before)
            raise
        self._holds_gradient = True

    def _clear(self) -> None:
        self._gradient.zero_()
        self._holds_gradient = False

    def _sum_over_ranks(self, scale: float) -> None:
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(self._gradient)
        if scale != 1:  # For full weights, multiplying by 1 would be a needless pass over gigabytes.
            self._gradient *= scale

    def step(self, settings: Adam) -> float:
        """Apply the gradient if its norm is finite, and clear it either way. Returns the norm."""
        self._sum_over_ranks(settings.gradient_scale)
        norm = nn.utils.clip_grad_norm_(self._parameters.values(), settings.max_grad_norm or torch.inf)
        if norm.isfinite():
            for group, decay in zip(self._adamw.param_groups, (settings.weight_decay, 0.0), strict=True):
                group.update(
                    lr=settings.learning_rate, betas=settings.betas, eps=settings.epsilon, weight_decay=decay
                )
            self._adamw.step()
        self._clear()
        return float(norm)

    def save(self, file: Path) -> None:
        tensors = {
            f"{name}:{kind}": gathered(tensor)
            for name, parameter in self._parameters.items()
            for kind, tensor in self._adamw.state.get(parameter, {}).items()
        }
        if is_first_rank():
            file.parent.mkdir(exist_ok=True)
            save_file(tensors, file)

    def load(self, file: Path) -> None:
        indices = {name: index for index, name in enumerate(self._parameters)}
        state: dict[int, dict[str, Tensor]] = {}
        for key, tensor in load_file(file).items():
            name, kind = key.split(":")
            state.setdefault(indices[name], {})[kind] = own_shard(tensor, like=self._parameters[name])
        self._adamw.load_state_dict(self._adamw.state_dict() | {"state": state})
        self._clear()


class ShardedOptimizer(Optimizer):
    """The optimizer under FSDP, which has already averaged each rank's part of the gradient over ranks."""

    def _allocate_gradient(self, parameters: list[nn.Parameter]) -> None:
        for parameter in parameters:
            parameter.grad = torch.zeros_like(parameter)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        yield  # A failed pass's gradient needs no undoing, since any failure ends all sharded ranks.

    def _clear(self) -> None:
        self._adamw.zero_grad(set_to_none=False)

    def _sum_over_ranks(self, scale: float) -> None:
        for parameter in self._parameters.values():
            assert parameter.grad is not None
            parameter.grad *= scale * torch.distributed.get_world_size()
