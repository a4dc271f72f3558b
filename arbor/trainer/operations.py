"""What one rank does for each operation."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from msgspec.structs import replace
from torch import Tensor

from arbor.modeling.model import LanguageModel
from arbor.protocol.messages import (
    Create,
    Drop,
    Forward,
    ForwardBackward,
    Item,
    Load,
    Loss,
    Operation,
    OptimizerStep,
    Publish,
    Result,
    Save,
)
from arbor.trainer.losses import LossInputs, completion_length, policy_loss
from arbor.trainer.memory import is_out_of_memory, thriftier
from arbor.trainer.packing import micro_batches
from arbor.trainer.policies import Base, FullPolicy, LoraPolicy, Policy, set_gradient_checkpointing
from arbor.trainer.scoring import score

# In a folder of its own, since SGLang reads every safetensors file beside the weights as weights.
OPTIMIZER_FILE = "training/optimizer.safetensors"


class Rank:
    def __init__(self, base: Base, rank: int = 0, ranks: int = 1) -> None:
        self._base = base
        self._rank, self._ranks = rank, ranks
        self.policies: dict[str, Policy] = {}

    def perform(self, operation: Operation, batch: list[Item]) -> Result:
        name = operation.policy
        # Ranks hold equal weights, so the first speaks for all where they would only repeat it.
        first = self._rank == 0
        match operation:
            case Create(lora=None):
                self.policies[name] = FullPolicy(self._base, operation)
            case Create(lora=lora) if lora:
                self.policies[name] = LoraPolicy(self._base, operation, lora)
            case Forward(reference=reference):
                return self._within_memory(name, batch, partial(self._forward, reference=reference))
            case ForwardBackward(loss=loss):
                return self._within_memory(name, batch, partial(self._forward_backward, loss=loss))
            case OptimizerStep():
                norm = self.policies[name].optimizer.step(operation)
                torch.cuda.empty_cache()  # A worker on the same GPU may want this memory back.
                return Result(sums={"grad_norm": norm} if first else {})
            case Publish() if first:
                self.policies[name].write_weights(Path(operation.folder), exact=False)
            case Save() if first:
                self.policies[name].write_weights(Path(operation.folder), exact=True)
                self.policies[name].optimizer.save(Path(operation.folder, OPTIMIZER_FILE))
            case Load():
                self.policies[name].read_weights(Path(operation.folder))
                if (file := Path(operation.folder, OPTIMIZER_FILE)).exists():
                    self.policies[name].optimizer.load(file)
            case Drop():
                self.policies.pop(name, None)
                gc.collect()  # A model and its hooks refer to each other.
        return Result()

    def _within_memory(
        self, name: str, batch: list[Item], work: Callable[[Policy, list[Item]], Result]
    ) -> Result:
        """Ranks shrink by themselves, since a rank's share of the batch does not depend on its settings."""
        policy, warnings = self.policies[name], list[str]()
        while True:
            try:
                return replace(work(policy, batch), warnings=warnings)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                cut = partial(micro_batches, batch, rank=self._rank, ranks=self._ranks)
                policy.settings, warning = thriftier(policy.settings, cut, error)
                warnings = [warning]
            # Only here has the exception let go of the tensors.
            gc.collect()
            torch.cuda.empty_cache()

    @torch.no_grad()
    def _forward(self, policy: Policy, batch: list[Item], reference: bool) -> Result:
        model = policy.reference() if reference else policy.current()
        result = Result()
        # Reading a result waits for the device, so all micro-batches are queued first.
        for items, logprobs, _ in list(self._score(model, policy, batch)):
            result.logprobs |= _per_item(items, logprobs)
        return result

    def _forward_backward(self, policy: Policy, batch: list[Item], loss: Loss) -> Result:
        model = policy.current()
        set_gradient_checkpointing(model, policy.settings.gradient_checkpointing)
        totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=model.device))
        with policy.optimizer.accumulating():
            for items, logprobs, entropies in self._score(model, policy, batch):
                value, sums = policy_loss(logprobs, LossInputs.of(list(items.values()), model.device), loss)
                value.backward()
                for name, amount in (sums | {"loss": value.detach(), "entropy": entropies.sum()}).items():
                    totals[name] += amount
                totals["tokens"] += len(logprobs)
        return Result(sums={name: float(total) for name, total in totals.items()})

    def _score(
        self, model: LanguageModel, policy: Policy, batch: list[Item]
    ) -> Iterator[tuple[dict[int, Item], Tensor, Tensor]]:
        """This rank's micro-batches: their items by index, their logprobs and their entropies."""
        for indices in micro_batches(batch, policy.settings.micro_batch_tokens, self._rank, self._ranks):
            items = {index: batch[index] for index in indices}
            with self._base.autocast():
                logprobs, entropies = score(model, [call for item in items.values() for call in item.calls])
            yield items, logprobs, entropies


def _per_item(items: dict[int, Item], logprobs: Tensor) -> dict[int, list[float]]:
    parts = logprobs.cpu().split([completion_length(item) for item in items.values()])
    return {index: part.tolist() for index, part in zip(items, parts, strict=True)}
