"""Adapters in float16, as on a T4."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from arbor.errors import InvalidInput
from arbor.protocol.messages import ForwardBackward, Lora, Loss, TrainingSequence, Turn
from arbor.protocol.tokens import floats
from arbor.trainer import float16
from tests import tiny
from tests.servers import post_group
from tests.training import NAME, gradient, make_rank, relative_error


def gradient_in(dtype, folder, weight, checkpointing=False):
    rank = make_rank(folder, Lora(4, 8), budget=30, checkpointing=checkpointing, dtype=dtype)
    turns = [Turn.of(list(range(3, 20)), list(range(own, own + 9))) for own in (30, 50, 70)]
    rank.perform(
        ForwardBackward(NAME, Loss("cross_entropy")), [TrainingSequence([t], floats(weight)) for t in turns]
    )
    return gradient(rank)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("weight", [1e-9, 1, 1e6])
def test_the_gradient_is_that_of_fp32_whatever_the_scale_of_the_loss(tiny_model, weight, checkpointing):
    half, exact = (
        gradient_in(t, tiny_model("qwen3"), weight, checkpointing) for t in (torch.float16, torch.float32)
    )
    assert relative_error(half, exact) < 0.01


def test_a_backward_pass_that_overflows_is_done_again(tiny_model, monkeypatch):
    folder, scales = tiny_model("llama"), float16._SCALES
    monkeypatch.setattr(float16, "_SCALES", (2.0**20,))
    assert not all(each.isfinite().all() for each in gradient_in(torch.float16, folder, 1).values())
    monkeypatch.setattr(float16, "_SCALES", (2.0**20, *scales))
    assert relative_error(gradient_in(torch.float16, folder, 1), gradient_in(torch.float32, folder, 1)) < 0.01


def test_a_model_that_overflows_is_refused_when_it_loads(tmp_path):
    weights = load_file(file := tiny.make_model(tmp_path) / "model.safetensors")
    weights["model.layers.0.mlp.down_proj.weight"] *= 1e5
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(InvalidInput, match="overflows in float16"):
        make_rank(tmp_path, Lora(4, 8), dtype=torch.float16)


def test_a_server_trains_in_it(server_type, tmp_path, llama):
    with server_type(tmp_path, {"dtype": "float16"}) as server:
        run = server.client.start_run(llama, lora=True, groups_per_step=1, learning_rate=1e-2)
        for _ in range(2):
            post_group(run)
            metrics = run.update_model().metrics
            assert (metrics["grad_norm"] > 0, 1e-6 < metrics["logprob_gap"] < 0.02) == (True, True)
