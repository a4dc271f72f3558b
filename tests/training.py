"""The server's GRPO step joined to a trainer rank in one process, where gradients can be read."""

import asyncio
import random

import torch

from arbor.algorithms.grpo import train_step
from arbor.algorithms.rollouts import Group, Rollout, SampledTurn
from arbor.algorithms.updates import TrainablePolicy
from arbor.protocol.messages import Create, OptimizerStep, TrainingSequence, Turn
from arbor.trainer.operations import Rank
from arbor.trainer.policies import Base
from tests.tiny import VOCABULARY

NAME = "policy-1"


def make_rank(
    folder, lora=None, budget=2048, checkpointing=False, dtype=torch.float32, teacher=None, quantization=None
):
    """A rank whose policy has moved away from its start, so that no gradient or KL is zero by accident."""
    rank = Rank(Base(str(folder), folder, dtype, torch.device("cpu"), quantization=quantization))
    rank.perform(Create(NAME, lora, 0, budget, checkpointing, teacher), [])
    noise = torch.Generator().manual_seed(1)
    for parameter in rank.policies[NAME].parameters.values():
        parameter.data += 0.01 * torch.randn(parameter.shape, generator=noise)
    return rank


def weights(rank):
    return {name: parameter.detach().clone() for name, parameter in rank.policies[NAME].parameters.items()}


def gradient(rank):
    return {name: parameter.grad.clone() for name, parameter in rank.policies[NAME].parameters.items()}


def run_step(rank, groups, options, step=1):
    """The step's result, and for each of its updates the weights before it and the gradient."""
    updates = []

    async def perform(operation, batch):
        if isinstance(operation, OptimizerStep):
            updates.append((weights(rank), gradient(rank)))
        return rank.perform(operation, batch or [])

    return asyncio.run(train_step(TrainablePolicy(NAME, perform), groups, step, options, ranks=1)), updates


def relative_error(actual, expected):
    assert actual.keys() == expected.keys()
    actual, expected = (
        torch.cat([tensors[name].flatten() for name in expected]) for tensors in (actual, expected)
    )
    assert expected.norm() > 0
    return float((actual - expected).norm() / expected.norm())


def random_groups(sizes, temperature=1.0, seed=0):
    """Groups with a common preamble, uneven lengths, shared beginnings, and one truncated completion each."""
    source = random.Random(seed)

    def tokens(low, high):
        return [source.randrange(3, VOCABULARY) for _ in range(source.randint(low, high))]

    preamble, groups = tokens(9, 9), []
    for size in sizes:
        prompt, opening = preamble + tokens(1, 8), tokens(2, 2)
        completions = [opening[: index % 3] + tokens(1, 10) for index in range(size)]
        rollouts = [
            Rollout(
                [SampledTurn(Turn.of(prompt, completion, temperature), "stop" if index else "length")],
                source.random(),
            )
            for index, completion in enumerate(completions)
        ]
        groups.append(Group(rollouts))
    return groups


def changing_batch(step):
    """With lengths of one token, of whole tiles, and equal to the model's own sizes. Grammars come late."""
    chance = random.Random(step)

    def tokens(count):
        return chance.choices(range(3, 300), k=count)

    prompt = tokens([1, 16, 64, 127, 128, 256, 320][step % 7])
    lengths = [1] if step % 5 == 0 else [chance.choice([1, 2, 17, 65, 129]) for _ in range(1 + step % 4)]
    grammar = "start: /(.|\\n)*/" if step > 12 else None
    return [TrainingSequence([Turn.of(prompt, tokens(n), 0.7, grammar)], chance.gauss()) for n in lengths]
