"""Each attention kernel gives what a dense mask of ancestors gives."""

import random
import shutil

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention

from arbor.algorithms.losses import compute_loss
from arbor.modeling.attention import ScoreSettings, TreeAttention
from arbor.modeling.model import LanguageModel
from arbor.modeling.tree_pass import TreePass
from arbor.protocol.messages import ForwardBackward, Loss, Turn
from arbor.trainer import flex
from arbor.trainer.flex import TILE, FlexTreeAttention
from arbor.trainer.loss_inputs import tokens_of
from arbor.trainer.scoring import Scoring
from arbor.trainer.tree import Tree
from arbor.worker.attention import CachedAttention
from tests.trainer.test_trainer import PPO, irregular_sequences, plain_gradient
from tests.training import NAME, gradient, make_rank, relative_error, weights

WINDOWS = [None, 1, 5, 300]


def bushy_tree(seed, prompt=300):
    chance = random.Random(seed)

    def tokens(most):
        return chance.choices(range(3), k=chance.randint(1, most))

    prompts = [[7] * prompt + tokens(50) for _ in range(3)] + [tokens(9)]
    tree = Tree([Turn.of(prompt, tokens(chance.choice([3, 200]))) for prompt in prompts for _ in range(4)])
    # An earlier pass has computed the first tokens of every other tree.
    return tree.branches(np.arange(seed % 2 * prompt // 2, len(tree.tokens)))


def ancestors(branches, window):
    seen = np.zeros((branches[-1].path[-1] + 1,) * 2, bool)
    for branch in branches:
        for position in branch.positions:
            seen[branch.path[position], branch.path[: position + 1][-(window or position + 1) :]] = True
    return torch.from_numpy(seen[seen.any(1)])


def inputs(branches):
    torch.manual_seed(0)
    queries, slots = ancestors(branches, None).shape
    return [torch.randn(queries, 6, 16), torch.randn(slots, 2, 16), torch.randn(slots, 2, 16)]


def dense(branches, query, key, value, scoring):
    scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(3, 1)) * scoring.scale
    scores = (scores / scoring.cap).tanh() * scoring.cap if scoring.cap else scores
    scores = scores.masked_fill(~ancestors(branches, scoring.window), -torch.inf)
    totals = scores.logsumexp(-1, keepdim=True)
    totals = totals if scoring.sinks is None else totals.logaddexp(scoring.sinks[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - totals).exp(), value.repeat_interleave(3, 1))


@pytest.fixture
def flex_on_cpu(monkeypatch):
    """torch has no compiled backward pass for a CPU, so this takes its reference implementation."""
    monkeypatch.setattr(flex, "_kernel", lambda: flex_attention.flex_attention)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", [TreeAttention, CachedAttention])
def test_blocks_give_the_dense_result(kind, seed, window):
    tree, scoring = bushy_tree(seed), ScoreSettings(0.25, window)
    torch.testing.assert_close(kind(tree)(*inputs(tree), scoring), dense(tree, *inputs(tree), scoring))


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize(("cap", "sinks"), [(1.5, False), (None, True), (1.5, True)])
@pytest.mark.parametrize("kind", [TreeAttention, CachedAttention, FlexTreeAttention])
def test_capped_scores_and_sinks_give_the_dense_result_and_its_gradient(flex_on_cpu, kind, cap, sinks):
    tree = bushy_tree(1, prompt=40)
    leaves = [each.requires_grad_() for each in (*inputs(tree), torch.arange(6.0))][: 3 + sinks]
    scoring = ScoreSettings(0.25, 30, cap, leaves[3] if sinks else None)
    actual, expected = kind(tree)(*leaves[:3], scoring), dense(tree, *leaves[:3], scoring)
    torch.testing.assert_close(actual, expected)
    weights = torch.randn_like(actual)
    gradients = (torch.autograd.grad(each, leaves, weights) for each in (actual, expected))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_large_scores_lose_no_more_in_bf16_than_in_torchs_own_kernel():
    tree = bushy_tree(0)
    query, key, value = inputs(tree)
    query[..., 0] = key[..., 0] = 30  # As in Qwen2's first layer, every score is in the hundreds.
    tensors = [tensor.bfloat16() for tensor in (query, key, value)]
    exact = dense(tree, *(tensor.float() for tensor in tensors), ScoreSettings(0.25))
    assert (TreeAttention(tree)(*tensors, ScoreSettings(0.25)) - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("seed", range(3))
def test_the_flex_mask_is_the_tree_and_its_tiles_agree_with_it(seed, window):
    tree = bushy_tree(seed)
    mask, expected = FlexTreeAttention(tree).plan(window, torch.zeros(())), ancestors(tree, window)
    seen = mask.mask_mod(0, 0, torch.arange(mask.shape[-2])[:, None], torch.arange(mask.shape[-1]))
    queries, slots = expected.shape
    assert seen[:queries, :slots].equal(expected)
    assert not seen[:queries, slots:].any()
    assert seen[queries:].any(1).all()

    def listed(counts, tiles):
        return [set(row[:count].tolist()) for count, row in zip(counts[0, 0], tiles[0, 0], strict=True)]

    partial, full = (
        listed(mask.kv_num_blocks, mask.kv_indices),
        listed(mask.full_kv_num_blocks, mask.full_kv_indices),
    )
    for row, tiles in enumerate(seen.view(len(partial), TILE, -1, TILE).transpose(1, 2)):
        needed = {column for column, tile in enumerate(tiles) if tile.any()}
        assert full[row] == {column for column, tile in enumerate(tiles) if tile.all()}
        assert not full[row] & partial[row]
        assert needed <= full[row] | partial[row] if window else needed == full[row] | partial[row]


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_training_through_flex_gives_the_gradient_of_plain_rows(tiny_model, flex_on_cpu, kind):
    rank, sequences = make_rank(tiny_model(kind), budget=60), irregular_sequences()
    rank.policies[NAME].current().attention = FlexTreeAttention
    rank.perform(ForwardBackward(NAME, PPO), sequences)
    assert relative_error(gradient(rank), plain_gradient(tiny_model(kind), weights(rank), sequences)) < 1e-4


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.long
def test_the_compiled_flex_kernel_gives_the_dense_result_at_any_size():
    for seed, window in enumerate([None, 300, None]):
        tree = bushy_tree(seed, prompt=300 * seed)
        scoring = ScoreSettings(0.25, window)
        actual = FlexTreeAttention(tree)(*inputs(tree), scoring)
        torch.testing.assert_close(actual, dense(tree, *inputs(tree), scoring))


def test_a_micro_batch_never_reads_from_its_device(tiny_model):
    """Tensors on the meta device have no values, so whatever would wait for a GPU's raises."""
    model, sequences = (
        LanguageModel(tiny_model("qwen3"), torch.float32, torch.device("cpu")),
        irregular_sequences(),
    )
    model.device = torch.device("meta")
    model.module.to(model.device).requires_grad_()
    tree = Tree(turns := [turn for sequence in sequences for turn in sequence.turns])
    attention = TreeAttention(tree.branches(np.arange(len(tree.tokens))))
    states = model.tree_states(tree.tokens.tolist(), TreePass(attention))
    scoring = Scoring(None)
    logprobs, _ = scoring.score(model, states, scoring.targets(turns, np.concatenate(tree.predicting)), 2**12)
    loss = Loss("ppo", {"clip_low": 0.8, "clip_high": 1.2, "ratio_level": "sequence"}, kl_weight=0.1)
    compute_loss(tokens_of(sequences, logprobs), loss)[0].backward()
    assert all(parameter.grad.is_meta for parameter in model.module.parameters())
