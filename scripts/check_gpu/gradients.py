"""The trainer's kernels and compiled code, against the plain computation."""

from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor
from torch._dynamo.utils import counters

from arbor.modeling.reading import CPU
from arbor.protocol.messages import Create, Forward, ForwardBackward, Lora, Loss, TrainingSequence, Turn
from arbor.protocol.tokens import floats
from arbor.trainer.operations import Rank
from arbor.trainer.policies import Base
from scripts.check_gpu.card import Card
from scripts.check_gpu.verdicts import require, require_fast_paths
from tests.training import NAME, changing_batch, gradient, random_groups, relative_error

TRAINERS_PATHS = ("FlexAttention", "compiled norms", "compiled logprobs")


def precision(card: Card) -> None:
    """the gradient in the server's precision, against fp32 on the CPU"""
    folder = card.tiny()
    # Full weights are never trained in float16.
    kinds = {"an adapter": Lora(8, 16)} | ({} if card.dtype == "float16" else {"full weights": None})
    for name, lora in kinds.items():
        ours = _gradient(card.rank(folder, card.dtype), lora)
        exact = _gradient(_exact_rank(folder), lora, rows=True)
        require(f"Relative error of {name} in {card.dtype}", relative_error(ours, exact), high=0.05)


def tree(card: Card) -> None:
    """the tree kernel's gradient against plain rows, both in fp32 on the device"""
    windowed = (card.tiny(kind, sliding_window=200) for kind in ("mistral", "gemma2", "gpt_oss"))
    for folder in (card.tiny(), *windowed, card.tiny("qwen3_5_text")):
        tree, rows = (_gradient(card.rank(folder, "float32"), rows=rows) for rows in (False, True))
        require(f"Relative error on {folder.name}", relative_error(tree, rows), high=fp32_bound(card, folder))


def compiling(card: Card) -> None:
    """twenty steps of changing lengths compile nothing after the first"""
    folder = card.tiny("qwen3")
    large = [TrainingSequence([Turn.of([own] * 200, range(300))], floats(1)) for own in range(64)]
    for lora in (Lora(8, 16), None)[: 1 + (card.dtype != "float16")]:
        rank, graphs = card.rank(folder, card.dtype), []
        rank.perform(Create(NAME, lora, 0, 2**15), [])
        for step in range(20):
            for operation in (ForwardBackward(NAME, Loss("ppo")), Forward(NAME))[: 1 + (step > 9)]:
                rank.perform(operation, changing_batch(step))
            graphs.append(counters["stats"]["unique_graphs"])
        # What no compiled variant fits would otherwise run uncompiled, without a word.
        with patch("arbor.modeling.compiling._OUTSIDE_A_PROOF", "fail_on_recompile"):
            rank.perform(ForwardBackward(NAME, Loss("ppo")), large)
        require_fast_paths(rank.policies[NAME].current(), "compiled gates", "the compiled rotary embedding")
        require(
            f"Graphs beyond the first step's {graphs[0]}",
            counters["stats"]["unique_graphs"] - graphs[0],
            high=0,
        )


def fp32_bound(card: Card, folder: Path) -> float:
    """On a gradient's relative error. fla multiplies fp32 in TF32."""
    return 1e-2 if folder.name == "qwen3_5_text" and card.is_gpu else 2e-3


def replies() -> list[TrainingSequence]:
    """24 completions that share 300 tokens."""
    preamble = [3 + index * 7 % 300 for index in range(300)]
    samples = [rollout.samples[0] for group in random_groups([8, 8, 8]) for rollout in group.rollouts]
    return [
        TrainingSequence([Turn.of([*preamble, *each.turn.prompt], each.turn.completion)], floats(1))
        for each in samples
    ]


def _exact_rank(folder: Path) -> Rank:
    return Rank(Base(str(folder), folder, torch.float32, CPU))


def _gradient(rank: Rank, lora: Lora | None = None, rows: bool = False) -> dict[str, Tensor]:
    """Of the replies, in micro-batches. `rows` takes them one by one."""
    rank.perform(Create(NAME, lora, 0, 400), [])
    model = rank.policies[NAME].current()
    assert model.takes_trees, "the model does not take trees"
    if rows:
        model.takes_trees = False
        model.module.set_attn_implementation("eager")
    rank.perform(ForwardBackward(NAME, Loss("cross_entropy")), replies())
    require_fast_paths(model, *TRAINERS_PATHS)
    return {name: tensor.cpu() for name, tensor in gradient(rank).items()}
