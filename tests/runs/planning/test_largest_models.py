"""The largest models and the longest rollouts that the planner takes on one GPU."""

import math

import pytest
import torch
from bitsandbytes.functional import quantize_4bit
from msgspec.structs import replace

from arbor.cli.forecast import recent_gpus
from arbor.errors import InvalidInput
from arbor.modeling.network import Network
from arbor.modeling.reading import skeleton_of
from arbor.protocol.adapter_files import is_stack
from arbor.sampling.models.outline import outline_of
from arbor.worker.row import SlotTable
from scripts.published import config_of, write_config
from tests.runs.planning.test_planner import batches, command, fullest, plan

NF4, BUILTIN = {"quantization": "nf4"}, {"engine": "builtin"}
WITH_EXPERTS = {"target_modules": ["all-attention", "experts"]}
LARGEST = [("Qwen3-4B", "1x16", {}), ("Qwen3-8B", "1x24", {}), ("Qwen3-32B", "1x80", {})]
LARGEST += [("Qwen3-30B-A3B", "1x80", {}), ("Qwen3-8B", "1x16", NF4), ("Qwen3-32B", "1x48", NF4)]


@pytest.mark.parametrize(("model", "machine", "options"), LARGEST)
def test_what_sglang_has_no_room_for_fits_with_one_copy_of_the_weights(model, machine, options, tmp_path):
    planned = plan(model, machine, **options)
    assert "--lend-weights" in command(planned, tmp_path)
    assert planned.workers.cache_tokens >= 8000
    assert fullest(planned) < planned.trainer.layout.worker_memory
    assert planned.warnings[-1].startswith("the slower builtin engine samples")


def bytes_in_4_bits(weight):
    codes, state = quantize_4bit(weight, quant_type="nf4")
    return codes.nbytes + state.absmax.nbytes


@pytest.mark.parametrize(
    ("model", "machine", "options"), [*LARGEST, ("Qwen3-30B-A3B", "1x80", {"lora_config": WITH_EXPERTS})]
)
def test_the_weights_the_adapter_and_the_cache_are_as_large_as_torch_counts(
    model, machine, options, tmp_path
):
    planned, meta = plan(model, machine, **options), torch.device("meta")
    network = Network(skeleton_of(write_config(model, tmp_path), torch.bfloat16), torch.bfloat16, meta)
    layers = {name: each for name, each in network.linear_layers.items() if each is not network.head}
    packed = {each.weight for each in layers.values()} if "quantization" in options else set()
    weights = [bytes_in_4_bits(x) if x in packed else x.nbytes for x in network.module.parameters()]
    assert planned.workers.setup.lent_bytes == planned.trainer.base_model_bytes == sum(weights)

    adapted = [each for name, each in layers.items() if planned.trainer.adapts_experts or not is_stack(name)]
    matrices = [shape for each in adapted for shape in each.matrix_shapes(16)]
    assert planned.trainer.adapter_parameters == sum(map(math.prod, matrices))

    cache = network.module(torch.zeros(1, 1, dtype=torch.int64, device=meta)).past_key_values
    token = sum(each.keys.nbytes + each.values.nbytes for each in cache.layers)
    table = SlotTable(1, meta).on_device
    assert planned.workers.setup.token_bytes == pytest.approx(token + table.nbytes, abs=8)


def test_what_sharing_frees_goes_to_micro_batches():
    chosen = batches(plan("Qwen3-8B", "1x80", BUILTIN))
    assert (chosen.tokens, chosen.recomputed) == (8192, 0)


def test_full_weights_and_weights_on_another_gpu_are_not_lent():
    assert not plan("Qwen3-0.6B", "1x80", BUILTIN, lora=False).workers.setup.lent_bytes
    assert not plan("Qwen3-0.6B", "2x80", BUILTIN).workers.setup.lent_bytes


def test_a_refusal_says_when_4_bits_or_sharing_would_fit():
    with pytest.raises(InvalidInput, match="It would fit in 4 bits, with quantization: nf4"):
        plan("Qwen3-8B", "1x16")
    with pytest.raises(InvalidInput, match=r"smaller model\.$"):
        plan("Qwen3-32B", "1x16")
    with pytest.raises(InvalidInput, match=r"set inference\.engine: auto"):
        plan("Qwen3-8B", "1x24", {"engine": "sglang"})


@pytest.mark.parametrize(
    ("training", "options", "cause"),
    [({}, {"lora": False}, "set lora"), ({"fsdp": True, "processes": 2}, {}, "cannot be sharded")],
)
def test_4_bits_are_refused_where_they_cannot_train(training, options, cause):
    with pytest.raises(InvalidInput, match=cause):
        plan("Qwen3-8B", "4x80", training=training, **NF4 | options)


def test_a_long_rollout_needs_main_memory_for_what_the_gpu_cannot_hold():
    def with_memory(gib):
        return plan("Qwen3-8B", replace(recent_gpus("1x48"), memory=gib * 2**30), max_context_length=40_000)

    roomy = with_memory(64)
    on_device = batches(roomy).tokens_on_device
    # Each layer has 8 heads of 128 keys and as many values, in bf16 and with gradients in fp32.
    assert roomy.waiting_bytes == (40_000 - on_device) * 36 * 2048 * 6
    assert roomy.shortage == ""
    assert with_memory(8).shortage.endswith("GiB of main memory, and 6.0 GiB is usable.")


def test_mamba_1_is_promised_neither_parts_nor_4_bits(tmp_path):
    shape = {"num_hidden_layers": 8, "hidden_size": 2048, "intermediate_size": 8192, "num_experts": 1}
    config_of("JambaForCausalLM", **shape).save_pretrained(tmp_path)
    model = outline_of(str(tmp_path))
    assert plan(model, "1x24", max_context_length=2000).workload.context == 2000
    assert "for activations" in plan(model, "1x24", max_context_length=90_000).shortage
    with pytest.raises(InvalidInput, match="Mamba 1 cannot compute in 4 bits"):
        plan(model, "1x24", **NF4)


def test_the_experts_are_adapted_unless_they_crowd_the_memory_and_then_the_run_says_so():
    roomy, tight = plan("Qwen3-30B-A3B", "1x141", BUILTIN), plan("Qwen3-30B-A3B", "1x80", BUILTIN)
    assert (roomy.trainer.adapts_experts, roomy.warnings) == (True, [])
    assert not tight.trainer.adapts_experts
    assert tight.warnings[0].startswith("the adapter leaves out the experts")
    named = plan("Qwen3-30B-A3B", "1x80", lora_config=WITH_EXPERTS)
    assert (named.trainer.adapts_experts, named.workers.cache_tokens >= 8000) == (True, True)
