"""One rank's forward and backward passes, as a share of the matmul peak."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from msgspec import structs

from arbor.cli.forecast import plan_for
from arbor.config.run import RunOptions
from arbor.config.server import ServerConfig
from arbor.errors import InvalidInput
from arbor.processes.devices import Hardware
from arbor.protocol.messages import (
    Adam,
    Create,
    ForwardBackward,
    Lora,
    Loss,
    OptimizerStep,
    TrainingSequence,
    Turn,
)
from arbor.protocol.tokens import floats
from arbor.sampling.models.size import ModelSize
from arbor.trainer.operations import Rank
from arbor.trainer.policies import Base
from arbor.trainer.tree import Tree
from scripts.bench import machine
from scripts.bench.drawn_models import DrawnModel, now, tokens_on


@dataclass(frozen=True)
class Batch:
    name: str
    groups: int
    group_size: int
    # Tokens of the prompt that all groups share, and that each has to itself.
    shared: int
    own: int
    replies: tuple[int, int]
    turns: int = 1
    result: int = 0

    def drawn(self, device: torch.device, seed: int) -> list[TrainingSequence]:
        chance = random.Random(seed)

        def text(count: int) -> list[int]:
            return chance.choices(range(3, 300), k=tokens_on(device, count))

        def rollout(context: list[int]) -> TrainingSequence:
            turns = []
            for _ in range(self.turns):
                turns.append(Turn.of(context, reply := text(chance.randint(*self.replies))))
                context = context + reply + text(self.result)
            return TrainingSequence(turns, floats(chance.gauss()))

        system = text(self.shared)
        prompts = [system + text(self.own) for _ in range(self.groups)]
        return [rollout(prompt) for prompt in prompts for _ in range(self.group_size)]


LONG = Batch("long replies", 4, 8, 0, 200, (500, 1500))
SHARED = Batch("a shared prompt", 4, 12, 1200, 300, (150, 450))
PROBE = Batch("a probe", 1, 4, 0, 200, (100, 200))
AGENT = Batch("an agent", 1, 8, 3000, 100, (50, 150), turns=10, result=400)


def report(
    drawn: DrawnModel,
    device: torch.device,
    dtype: torch.dtype,
    hardware: Hardware,
    lora: bool,
    batches: list[Batch],
) -> Iterator[str]:
    """In the micro-batches that the planner gives a GPU of its own, and then one shared with a worker."""
    peak, gpu = machine.matmul_peak(device.type, str(dtype).removeprefix("torch.")), hardware.gpus[:1]
    config, options = ServerConfig.parse({"inference": {"engine": "builtin"}}), RunOptions(lora=lora)
    with drawn.on(device) as (folder, outline):
        rank = Rank(Base(drawn.name, folder, dtype, device))
        for place, gpus, measured in (("alone", 2, batches), ("beside the worker", 1, batches[:1])):
            try:
                plan = plan_for(config, outline, structs.replace(hardware, gpus=gpu * gpus), options)
            except InvalidInput:
                yield f"{place}: it does not fit"
                return
            sizes = plan.micro_batches_beside(plan.workers)
            settings = sizes.applied_to(Create("", Lora(16, 32) if lora else None, 0, 1))
            if not rank.policies:
                rank.perform(settings, [])
            rank.policies[""].settings = settings
            yield f"{place}, in {sizes}:"
            for batch in measured:
                yield from _measure(rank, outline.size, device, batch, peak)


def _measure(rank: Rank, size: ModelSize, device: torch.device, batch: Batch, peak: float) -> Iterator[str]:
    policy = rank.policies[""]
    # The first warms up, and the second has other lengths, as in a real run.
    for seed in range(2):
        sequences, began = batch.drawn(device, seed), now(device)
        yield from (
            f"  {each}" for each in rank.perform(ForwardBackward("", Loss("ppo")), sequences).warnings
        )
        seconds = now(device) - began
        rank.perform(OptimizerStep("", Adam(1e-6)), [])
    tree = Tree([turn for sequence in sequences for turn in sequence.turns])
    pairs = sum(
        int(branch.positions.sum()) + branch.fresh for branch in tree.branches(np.arange(len(tree.tokens)))
    )
    weights = size.active_parameters * len(tree.tokens)
    weights += policy.current().head.weight.numel() * sum(sequence.length for sequence in sequences)
    # Nothing that is computed again counts. Attention has two products forward, and four backward.
    products = 2 if policy.settings.lora else 3
    operations = 2 * (products * weights + 6 * pairs * size.attention_layers * size.heads * size.head_size)
    share = operations / seconds / peak
    yield f"  {batch.name}: {len(tree.tokens):,} tokens in {seconds:.2f} s, {share:.0%} of the peak"
