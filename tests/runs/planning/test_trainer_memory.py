"""The estimate of activations, against the tensors that a real pass holds."""

import pytest
import torch

from arbor.modeling.attention import TreeAttention
from arbor.protocol.messages import ForwardBackward, Lora, Loss, TrainingSequence, Turn
from arbor.protocol.tokens import floats
from arbor.runs.planning.trainer_memory import MicroBatches
from tests import fast, tiny
from tests.runs.planning.test_planner import plan
from tests.servers import hardware
from tests.training import NAME, make_rank
from tests.watch import Watch

# In the proportions of published models.
SHAPE = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "head_dim": 64}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 4, "moe_intermediate_size": 96}
HYBRID = {"layer_types": ["linear_attention"] * 3 + ["full_attention"], "linear_num_key_heads": 1}
HYBRID |= {"linear_num_value_heads": 2, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
LAYERS_OF_8B = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 2, "head_dim": 128}
LAYERS_OF_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8}
TOKENS = 512
DENSE = ["all-attention", "all-mlp"]
CASES = [("qwen3", {}, DENSE), ("qwen3", {}, None), ("qwen2_moe", EXPERTS, ["all-attention"])]
CASES += [("qwen2_moe", EXPERTS, ["all-attention", "experts"])]


def options_of(targets):
    return {"lora": bool(targets), "lora_config": targets and {"r": 2, "target_modules": targets}}


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("kind", "changes", "lora"), [*CASES, ("qwen3_5_text", HYBRID, DENSE)])
def test_a_pass_holds_about_what_was_planned(tmp_path, kind, changes, lora, checkpointing):
    folder = tiny.make_model(tmp_path, kind, **SHAPE | changes)
    trainer = plan(folder, hardware(), {"engine": "builtin"}, **options_of(lora), bf16=True).trainer
    # Full weights have a copy in bf16 too.
    planned = trainer.activation_bytes(MicroBatches(TOKENS, checkpointing)) + 2 * trainer.size.parameters * (
        not lora
    )
    rank = make_rank(folder, lora and Lora(2, 2, lora), TOKENS, checkpointing, torch.bfloat16)
    with Watch() as watch:
        batch = [TrainingSequence([Turn.of([7] * (TOKENS - 31), [9] * 32)], floats(1))]
        rank.perform(ForwardBackward(NAME, Loss("cross_entropy")), batch)
    assert 0.6 < watch.peak / planned < 1.1


@pytest.mark.long
@pytest.mark.parametrize(("kind", "changes", "lora"), [*CASES, ("qwen3", LAYERS_OF_8B, DENSE)])
def test_compiled_operations_keep_about_what_was_planned_for_a_gpu(
    tmp_path, monkeypatch, kind, changes, lora
):
    fast.turn_on(monkeypatch, "inductor")
    folder = tiny.make_model(tmp_path, kind, **SHAPE | changes)
    rank, kept = make_rank(folder, lora and Lora(2, 2, lora), TOKENS, False, torch.bfloat16), {}
    # It keeps what FlexAttention's kernel does, where that one's reference keeps more.
    rank.policies[NAME].current().attention = TreeAttention

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    def bytes_kept(tokens):
        kept.clear()
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            rank.perform(operation, [TrainingSequence([Turn.of([7] * tokens, [9] * 2)], floats(1))])
        return sum(each.nbytes() for each in kept.values())

    operation = ForwardBackward(NAME, Loss("cross_entropy"))
    bytes_kept(2)
    trainer = plan(folder, "2x80", {"engine": "builtin"}, **options_of(lora)).trainer
    added = bytes_kept(TOKENS - 1) - bytes_kept(TOKENS // 2 - 1)
    assert 0.75 < added / trainer.activation_bytes(MicroBatches(TOKENS // 2, False)) < 1.05
