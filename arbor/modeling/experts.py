"""A mixture's experts under an adapter, or in a CUDA graph. Otherwise transformers computes them."""

from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.integrations.moe import _grouped_mm

from arbor.modeling.adapters import RANK_STEP, Adaptable, Shape, mix_in

# The value of a config's `_experts_implementation` under which every expert computes every token.
EVERY_EXPERT = "arbor_every_expert"


class _Rows(Protocol):
    """A way to lay out the pairs of a token and an expert that are computed."""

    def of_tokens(self, values: Tensor) -> Tensor: ...

    def of_experts(self, values: Tensor) -> Tensor: ...

    def product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each row by its expert's matrix in [experts, inputs, outputs]."""

    def chosen(self, rows: Tensor) -> Tensor:
        """The rows that the router chose, as [tokens, choices, features]."""


class _ChosenExperts:
    """A row for each of the router's choices, sorted by expert."""

    def __init__(self, choices: Tensor, experts: int) -> None:
        self._choices = choices
        self._experts, self._order = choices.flatten().sort()
        numbers = torch.arange(experts, device=choices.device)
        self._ends = torch.searchsorted(self._experts, numbers, right=True, out_int32=True)
        self._tokens = self._order // choices.shape[1]

    def of_tokens(self, values: Tensor) -> Tensor:
        return values[self._tokens]

    def of_experts(self, values: Tensor) -> Tensor:
        return values[self._experts]

    def product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        return _grouped_mm(rows, matrices, self._ends)

    def chosen(self, rows: Tensor) -> Tensor:
        return rows[self._order.argsort().view_as(self._choices)]


class _EveryExpert:
    """All pairs, as [experts, tokens]. A decoding step has few tokens, and reads most experts anyway."""

    def __init__(self, choices: Tensor, experts: int) -> None:
        self._choices, self._experts = choices, experts

    def of_tokens(self, values: Tensor) -> Tensor:
        return values.expand(self._experts, -1, -1)

    def of_experts(self, values: Tensor) -> Tensor:
        return values[:, None]

    def product(self, rows: Tensor, matrices: Tensor) -> Tensor:
        return torch.bmm(rows, matrices)

    def chosen(self, rows: Tensor) -> Tensor:
        return rows[self._choices, torch.arange(len(self._choices), device=rows.device)[:, None]]


class Stack(Adaptable):
    """One projection of all the experts. Its weights stay in the experts' module."""

    _experts: Any

    def __init__(self, experts: nn.Module, name: str) -> None:
        super().__init__()
        vars(self).update(_experts=experts)
        self.name = name

    @property
    def like(self) -> Tensor:
        weight: Tensor = getattr(self._experts, self.name)
        return weight

    @property
    def shape(self) -> Shape:
        experts, *sides = self.like.shape
        return experts, *(sides[::-1] if self._experts.is_transposed else sides)

    def merge(self, change: Tensor) -> None:
        merged = self.like + (change.mT if self._experts.is_transposed else change)
        setattr(self._experts, self.name, nn.Parameter(merged.contiguous()))

    def forward(self, inputs: Tensor, rows: _Rows) -> Tensor:
        weight = self.like
        outputs = rows.product(inputs, weight if self._experts.is_transposed else weight.mT)
        if self._experts.has_bias:
            outputs.add_(rows.of_experts(getattr(self._experts, f"{self.name}_bias")))
        if self.down is None:
            return outputs
        # Autocast does not convert the inputs of a grouped matmul.
        down, up = self.down.to(weight.dtype), self.up.to(weight.dtype)
        if padding := -up.shape[-1] % RANK_STEP:
            down, up = pad(down, (0, 0, 0, padding)), pad(up, (0, padding))
        projected = rows.product(inputs, down.mT)
        if self.adapter.foreign is not None:
            projected.masked_fill_(rows.of_tokens(self.adapter.foreign), 0)
        return outputs.add_(rows.product(projected, up.mT), alpha=self.adapter.scale)


class AdaptedExperts(nn.Module):
    """Mixed into the class of a module that has transformers' interface for experts."""

    stacks: tuple[Stack, Stack]

    @staticmethod
    def convert(module: Any) -> "AdaptedExperts":
        experts = mix_in(AdaptedExperts, module)
        first = "gate_up_proj" if module.has_gate else "up_proj"
        experts.stacks = Stack(module, first), Stack(module, "down_proj")
        return experts

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Any:
        first, second = self.stacks
        uses_all = self.config._experts_implementation == EVERY_EXPERT
        if not uses_all and first.down is None and second.down is None:
            return super().forward(hidden_states, top_k_index, top_k_weights)
        rows: _Rows = (_EveryExpert if uses_all else _ChosenExperts)(top_k_index, len(self.down_proj))
        wide = first(rows.of_tokens(hidden_states), rows)
        gated = (self._apply_gate if self.has_gate else self.act_fn)(wide.flatten(0, -2))
        chosen = rows.chosen(second(gated.unflatten(0, wide.shape[:-1]), rows))
        if getattr(self, "has_post_expert_norm", False):  # Older transformers lacks this attribute.
            chosen = self._apply_post_expert_norm(chosen.flatten(0, 1), top_k_index.flatten()).view_as(chosen)
        return (chosen * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def is_experts(module: nn.Module) -> bool:
    return hasattr(module, "_apply_gate") and hasattr(module, "is_transposed")
