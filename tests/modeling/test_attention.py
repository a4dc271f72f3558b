"""Each attention kernel gives what a dense mask of ancestors gives."""

import functools
import random
import shutil

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

from arbor.algorithms.losses import compute_loss
from arbor.modeling.attention import TreeAttention
from arbor.modeling.model import LanguageModel
from arbor.protocol.messages import ForwardBackward, Lora, Loss, Turn
from arbor.trainer import flex
from arbor.trainer.flex import TILE, FlexTreeAttention
from arbor.trainer.loss_inputs import tokens_of
from arbor.trainer.packing import Tree
from arbor.trainer.scoring import score
from arbor.worker.attention import CachedAttention
from tests.trainer.test_trainer import PPO, irregular_sequences, plain_gradient
from tests.training import NAME, gradient, make_rank, relative_error, weights

WINDOWS = [None, 1, 5, 300]


def bushy_tree(seed, prompt=300):
    chance = random.Random(seed)

    def tokens(most):
        return chance.choices(range(3), k=chance.randint(1, most))

    prompts = [[7] * prompt + tokens(50) for _ in range(3)] + [tokens(9)]
    return Tree(Turn.of(prompt, tokens(chance.choice([3, 200]))) for prompt in prompts for _ in range(4))


def ancestors(tree, window):
    seen = np.zeros((len(tree.tokens),) * 2, bool)
    for branch in tree.branches:
        for position in branch.positions:
            seen[branch.path[position], branch.path[: position + 1][-(window or position + 1) :]] = True
    return torch.from_numpy(seen)


def inputs(tree):
    torch.manual_seed(0)
    return [torch.randn(len(tree.tokens), heads, 16) for heads in (6, 2, 2)]


def dense(tree, window, *tensors):
    by_head = (tensor.transpose(0, 1) for tensor in tensors)
    return scaled_dot_product_attention(*by_head, ancestors(tree, window), enable_gqa=True).transpose(0, 1)


@pytest.fixture
def flex_on_cpu(monkeypatch):
    """torch has no compiled backward pass for a CPU, so this takes its reference implementation."""
    monkeypatch.setattr(flex, "_kernel", lambda: flex_attention.flex_attention)
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "kind",
    [TreeAttention, lambda branches: CachedAttention(branches, lambda *pair: pair)],
    ids=["train", "sample"],
)
def test_blocks_give_the_dense_result(kind, seed, window):
    tree = bushy_tree(seed)
    actual = kind(tree.branches)(*inputs(tree), None, window)
    torch.testing.assert_close(actual, dense(tree, window, *inputs(tree)))


def test_large_scores_lose_no_more_in_bf16_than_in_torchs_own_kernel():
    tree = bushy_tree(0)
    query, key, value = inputs(tree)
    query[..., 0] = key[..., 0] = 30  # As in Qwen2's first layer, every score is in the hundreds.
    tensors = [tensor.bfloat16() for tensor in (query, key, value)]
    exact = dense(tree, None, *(tensor.float() for tensor in tensors))
    assert (TreeAttention(tree.branches)(*tensors, None, None) - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("seed", range(3))
def test_the_flex_mask_is_the_tree_and_its_tiles_agree_with_it(seed, window):
    tree = bushy_tree(seed)
    mask, size = FlexTreeAttention(tree.branches).plan(window, torch.zeros(())), len(tree.tokens)
    places = torch.arange(mask.shape[-1])
    seen = mask.mask_mod(0, 0, places[:, None], places)
    assert seen[:size, :size].equal(ancestors(tree, window))
    assert seen[size:].equal(places[size:, None] == places)

    def listed(counts, tiles):
        return [set(row[:count].tolist()) for count, row in zip(counts[0, 0], tiles[0, 0], strict=True)]

    partial, full = (
        listed(mask.kv_num_blocks, mask.kv_indices),
        listed(mask.full_kv_num_blocks, mask.full_kv_indices),
    )
    for row, tiles in enumerate(seen.view(-1, TILE, len(partial), TILE).transpose(1, 2)):
        needed = {column for column, tile in enumerate(tiles) if tile.any()}
        assert full[row] == {column for column, tile in enumerate(tiles) if tile.all()}
        assert not full[row] & partial[row]
        assert needed <= full[row] | partial[row] if window else needed == full[row] | partial[row]


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_training_through_flex_gives_the_gradient_of_plain_rows(tiny_model, flex_on_cpu, kind):
    rank, sequences = make_rank(tiny_model(kind)), irregular_sequences()
    assert flex.fault_of_flex(rank.policies[NAME].reference()) is None
    rank.policies[NAME].current().attention = FlexTreeAttention
    rank.perform(ForwardBackward(NAME, PPO), sequences)
    assert relative_error(gradient(rank), plain_gradient(tiny_model(kind), weights(rank), sequences)) < 1e-4


def test_float16_can_go_backward_twice_through_the_compiled_kernel(tiny_model, monkeypatch):
    """This backend has the compiler's rules for the backward pass, and works on a CPU."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    monkeypatch.setattr(flex, "_kernel", functools.cache(flex._kernel.__wrapped__))
    plain, rank = (make_rank(tiny_model("llama"), Lora(4, 8), dtype=torch.float16) for _ in range(2))
    with rank._base.autocast():
        assert flex.fault_of_flex(rank.policies[NAME].current()) is None
    rank.policies[NAME].current().attention = FlexTreeAttention
    for each in (plain, rank):
        each.perform(ForwardBackward(NAME, PPO), irregular_sequences()[:4])
    assert relative_error(gradient(rank), gradient(plain)) < 0.02


def test_a_flex_kernel_that_is_wrong_or_fails_is_found_out(tiny_model, monkeypatch):
    model = LanguageModel(tiny_model("llama"), torch.float32, torch.device("cpu"))
    monkeypatch.setattr(flex, "_kernel", lambda: lambda query, *_, **__: query)
    assert flex.fault_of_flex(model) == "it computes something else"
    monkeypatch.setattr(flex, "_kernel", lambda: 1 / 0)
    assert flex.fault_of_flex(model) == "division by zero"


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@pytest.mark.long
def test_the_compiled_flex_kernel_gives_the_dense_result_at_any_size():
    for seed, window in enumerate([None, 300, None]):
        tree = bushy_tree(seed, prompt=300 * seed)
        actual = FlexTreeAttention(tree.branches)(*inputs(tree), None, window)
        torch.testing.assert_close(actual, dense(tree, window, *inputs(tree)))


def test_a_micro_batch_never_reads_from_its_device(tiny_model):
    """Tensors on the meta device have no values, so whatever would wait for a GPU's raises."""
    model, sequences = (
        LanguageModel(tiny_model("qwen3"), torch.float32, torch.device("cpu")),
        irregular_sequences(),
    )
    model.device = torch.device("meta")
    model.module.to(model.device).requires_grad_()
    logprobs, _ = score(model, [turn for sequence in sequences for turn in sequence.turns], grammars=None)
    loss = Loss("ppo", {"clip_low": 0.8, "clip_high": 1.2, "ratio_level": "sequence"}, kl_weight=0.1)
    compute_loss(tokens_of(sequences, logprobs), loss)[0].backward()
    assert all(parameter.grad.is_meta for parameter in model.module.parameters())
