"""Adapters on a mixture's experts, against PEFT."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file

from arbor.errors import InvalidInput
from arbor.modeling import merging
from arbor.modeling.adapters import load_matrices, save_matrices
from arbor.protocol.filenames import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from arbor.protocol.messages import Forward, ForwardBackward, Load, Lora, Save
from arbor.store.adapters import check_adapter
from arbor.store.weights import read_shapes
from tests import tiny
from tests.trainer.test_trainer import PPO, adapters_gradient, irregular_sequences
from tests.training import NAME, gradient, make_rank, relative_error, weights

# Plain stacks, transposed ones with biases, and ones without a gate.
UNGATED = {"layers_block_type": ["moe", "attention"], "n_routed_experts": 4, "num_experts_per_tok": 2}
UNGATED |= {
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 32,
    "n_group": 1,
    "topk_group": 1,
}
KINDS = {"qwen2_moe": {"num_experts": 32}, "gpt_oss": {}, "nemotron_h": UNGATED}


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_and_logprobs_are_pefts(tmp_path, kind):
    folder, batch = tiny.make_model(tmp_path / "base", kind, **KINDS[kind]), irregular_sequences()
    rank = make_rank(folder, Lora(3, 8, ["all-attention", "experts"]), budget=100)
    rank.perform(ForwardBackward(NAME, PPO), batch)
    save_matrices(gradient(rank), tmp_path / "ours")
    ours, theirs = load_file(tmp_path / "ours"), adapters_gradient(rank, folder, batch, tmp_path)
    of_experts = [name for name in theirs if ".experts." in name]
    assert len(of_experts) == 4 * (1 if kind == "nemotron_h" else 2)
    assert relative_error(ours, theirs) < 1e-4
    assert relative_error(*({name: each[name] for name in of_experts} for each in (ours, theirs))) < 1e-4

    (turn,), adapted = batch[0].turns, peft.PeftModel.from_pretrained(tiny.load(folder), tmp_path).eval()
    expected = tiny.logprobs(adapted, turn.prompt, turn.completion, turn.temperature).tolist()
    assert rank.perform(Forward(NAME), batch).logprobs[0] == pytest.approx(expected, abs=1e-4)
    assert "experts" in check_adapter(tmp_path, read_shapes(folder)).target_modules

    merging.main("float32", "", str(folder), str(tmp_path), str(folder), str(tmp_path / "merged"))
    merged = tiny.logprobs(tiny.load(tmp_path / "merged"), turn.prompt, turn.completion, turn.temperature)
    assert merged.tolist() == pytest.approx(expected, abs=1e-4)


def test_pefts_adapter_trains_on_and_is_saved_as_it_came(tiny_model, tmp_path):
    base, theirs, ours = tiny_model("gpt_oss"), tmp_path / "theirs", tmp_path / "ours"
    tiny.make_adapter(theirs, base, layers=["experts"])
    rank = make_rank(base, Lora(1, 1, like=str(theirs)))
    ours.mkdir()
    for operation in (Load(NAME, str(theirs)), Save(NAME, str(ours)), Load(NAME, str(ours))):
        rank.perform(operation, [])
    assert relative_error(*(load_file(each / ADAPTER_WEIGHTS) for each in (ours, theirs))) == 0
    assert relative_error(weights(rank), load_matrices(theirs / ADAPTER_WEIGHTS, 4)) == 0


def test_experts_train_in_16_bits(tiny_model):
    lora = Lora(3, 8, ["experts"])
    exact, rounded = (
        make_rank(tiny_model("gpt_oss"), lora, dtype=each) for each in (torch.float32, torch.bfloat16)
    )
    for rank in (exact, rounded):
        rank.perform(ForwardBackward(NAME, PPO), irregular_sequences())
    assert relative_error(gradient(rounded), gradient(exact)) < 0.3


@pytest.mark.parametrize("targets", [["experts.gate_up_proj"], ["experts.down_proj"], None])
def test_matrices_that_peft_would_give_to_another_projection_are_refused(tiny_model, tmp_path, targets):
    tiny.make_adapter(tmp_path, tiny_model("qwen2_moe"), layers=["experts"])
    config = json.loads((tmp_path / ADAPTER_CONFIG).read_text())
    (tmp_path / ADAPTER_CONFIG).write_text(json.dumps(config | {"target_parameters": targets}))
    with pytest.raises(InvalidInput, match="both projections"):
        check_adapter(tmp_path, read_shapes(tiny_model("qwen2_moe")))
