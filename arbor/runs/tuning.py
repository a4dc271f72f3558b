"""Supervised fine-tuning and DPO, each as a step over the trainer's operations."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from msgspec import Raw
from msgspec.structs import replace

from arbor.config.run import RunOptions
from arbor.protocol.messages import Call, Forward, Item, Loss
from arbor.runs.metrics import Metrics, finite
from arbor.runs.schedule import learning_rate
from arbor.runs.updates import NOT_FINITE, CallTrainer, Outcome, update
from arbor.store.datasets import Example, unpack

# A whole file is scored in parts of this many examples.
_PART = 64


@dataclass(frozen=True)
class Tuning:
    call: CallTrainer
    policy: str
    # DPO's. Without it, the tuning is supervised.
    beta: float | None

    @property
    def _loss(self) -> Loss:
        return Loss("likelihood") if self.beta is None else Loss("preference", beta=self.beta)

    def _item(self, example: Example) -> Item:
        calls = [Call(prompt, completion) for prompt, completion in example.turns]
        if self.beta is None:
            return Item(calls, advantage=1.0)
        signs = [sign for sign, call in zip((1.0, -1.0), calls, strict=True) for _ in call.completion]
        return Item(calls, signs, reference_logprobs=example.reference_logprobs)

    def _units(self, items: list[Item]) -> int:
        """What the loss is a mean over: tokens, or for DPO pairs."""
        return sum(item.length for item in items) if self.beta is None else len(items)

    async def train(self, batch: list[Raw], step: int, options: RunOptions) -> Outcome:
        items, rate = list(map(self._item, unpack(batch))), learning_rate(step, options)
        weight = 1 / self._units(items)
        items = [replace(item, weight=weight) for item in items]
        metrics = {"learning_rate": rate, "items": len(items)}
        if not (sums := await update(self.call, self.policy, self._loss, items, rate, options)):
            return Outcome(metrics, warnings=[NOT_FINITE])
        metrics |= _described(sums) | {"grad_norm": sums["grad_norm"], "completion_tokens": sums["tokens"]}
        return Outcome(finite(metrics | {"entropy": sums["entropy"] / sums["tokens"]}), changed_weights=True)

    async def validate(self, examples: list[Raw]) -> Metrics:
        sums, units = Counter[str](), 0
        for part in _parts(examples):
            items = list(map(self._item, unpack(part)))
            sums.update((await self.call(Forward(self.policy, loss=self._loss), items)).sums)
            units += self._units(items)
        return finite({f"validation_{name}": total / units for name, total in _described(sums).items()})

    async def with_references(self, examples: list[Raw]) -> list[Raw]:
        """Scored once, by the policy as it is now. No second model is then needed, whatever it began from."""
        scored = []
        for part in map(unpack, _parts(examples)):
            logprobs = (await self.call(Forward(self.policy), list(map(self._item, part)))).logprobs
            scored += [Example(each.turns, logprobs[index]).packed() for index, each in enumerate(part)]
        return scored


def _described(sums: Metrics | Counter[str]) -> Metrics:
    return {name: sums[name] for name in ("loss", "margin", "accuracy") if name in sums}


def _parts(examples: list[Raw]) -> Iterator[list[Raw]]:
    return (examples[start : start + _PART] for start in range(0, len(examples), _PART))
