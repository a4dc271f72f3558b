"""A rollout far longer than a micro-batch is computed in parts, with the same gradient."""

import random

import pytest
import torch

from arbor.protocol.messages import Forward, ForwardBackward, Lora, TrainingSequence, Turn
from arbor.protocol.tokens import floats
from arbor.trainer import passes, pieces
from tests import tiny
from tests.runs.planning.test_trainer_memory import SHAPE
from tests.trainer.test_prefixes import distinct, episodes, replies
from tests.trainer.test_trainer import PPO, adapters_gradient, plain_gradient
from tests.training import NAME, gradient, make_rank, relative_error, weights
from tests.watch import Watch


def rollout(tokens, prompt=8):
    words = random.Random(0).choices(range(3, 300), k=tokens + 1)
    return [TrainingSequence([Turn.of(words[:prompt], words[prompt:], 0.8)], floats(1))]


def passes_of(rank):
    sizes = []
    embeddings = rank.policies[NAME].current().module.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].numel()))
    return sizes


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", *tiny.HYBRIDS])
def test_a_rollout_of_16_micro_batches_has_the_gradient_of_a_plain_row(tiny_model, kind):
    rank, batch = make_rank(tiny_model(kind), budget=32), rollout(16 * 32)
    sizes = passes_of(rank)
    trained = rank.perform(ForwardBackward(NAME, PPO), batch)
    assert max(sizes) == 32
    assert relative_error(gradient(rank), plain_gradient(tiny_model(kind), weights(rank), batch)) < 1e-4
    assert rank.perform(Forward(NAME), batch).logprobs[0] == pytest.approx(trained.logprobs[0], abs=1e-5)


@pytest.mark.parametrize("batch", [replies(400, count=6), episodes()], ids=["replies", "episodes"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_shared_prompts_and_branching_turns_are_cut_too(tiny_model, tmp_path, kind, batch):
    rank = make_rank(tiny_model(kind), Lora(4, 8, ["q_proj", "up_proj"]), budget=32)
    rank.policies[NAME].settings.longest_pass, sizes = 100, passes_of(rank)
    sums = rank.perform(ForwardBackward(NAME, PPO), batch).sums
    assert (max(sizes) <= 32, sums["computed_tokens"]) == (True, distinct(batch))
    assert relative_error(gradient(rank), adapters_gradient(rank, tiny_model(kind), batch, tmp_path)) < 1e-4


def test_parts_have_the_same_gradient_in_float16(tiny_model):
    cut, whole = (make_rank(tiny_model("llama"), Lora(4, 8), size, dtype=torch.float16) for size in (32, 512))
    for rank in (cut, whole):
        rank.perform(ForwardBackward(NAME, PPO), rollout(300))
    assert relative_error(gradient(cut), gradient(whole)) < 1e-2


@pytest.mark.parametrize("prompt", [8, 2000])
def test_beyond_keys_and_values_it_holds_at_most_two_micro_batches(tmp_path, prompt):
    folder = tiny.make_model(tmp_path, "qwen3", **SHAPE, max_position_embeddings=4096)
    rank, peaks = make_rank(folder, Lora(2, 2), budget=128), []
    for batch in (rollout(128), rollout(16 * 128, prompt)):
        with Watch() as watch:
            rank.perform(ForwardBackward(NAME, PPO), batch)
        peaks.append(watch.peak)
    keys_and_values = 16 * 128 * 2 * SHAPE["num_hidden_layers"] * 2 * SHAPE["head_dim"] * 4
    assert 0 < peaks[1] - 2 * keys_and_values < 2 * peaks[0]


def test_a_device_without_room_for_the_keys_leaves_them_in_main_memory(tiny_model, monkeypatch):
    """A CPU is named by another index here, to tell it from the host."""
    rank, batch, places = make_rank(tiny_model("llama"), budget=32), rollout(16 * 32), []
    rank.policies[NAME].base.device = torch.device("cpu", 0)

    def with_room_for_ten_parts(piece, outputs, trains, device):
        places.append(device.index)
        if len(places) > 10 and device.index == 0:
            places.clear()
            raise torch.OutOfMemoryError
        return pieces.Prefix(piece, outputs, trains, device)

    monkeypatch.setattr(passes, "Prefix", with_room_for_ten_parts)
    (warning,) = rank.perform(ForwardBackward(NAME, PPO), batch).warnings
    assert ("in main memory" in warning, places) == (True, [None] * 15)
    assert relative_error(gradient(rank), plain_gradient(tiny_model("llama"), weights(rank), batch)) < 1e-4

    places.clear()
    rank.policies[NAME].settings.tokens_on_device = 4 * 32
    assert not rank.perform(ForwardBackward(NAME, PPO), batch).warnings
    assert places == [0] * 4 + [None] * 11
