"""What the planner makes of published models on machines that are only described."""

from pathlib import Path
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from arbor.cli.forecast import plan_for, recent_gpus
from arbor.config.basics import GIB
from arbor.config.run import RunOptions
from arbor.config.server import ServerConfig
from arbor.errors import InvalidInput
from arbor.processes.devices import plan_layout
from arbor.protocol.messages import TrainingSequence, Turn
from arbor.protocol.tokens import floats
from arbor.runs.planning.planner import Planner
from arbor.sampling.models.loading import read_config
from arbor.sampling.models.outline import Outline
from arbor.sampling.models.size import size_of
from arbor.sampling.workers.engines import engines_for
from arbor.store.records import Teacher
from arbor.store.weights import read_shapes
from arbor.trainer.packing import Packer
from scripts.plans import outline, table
from tests.servers import hardware

# As torch reports them.
T4, L4, RTX_4090 = (
    replace(hardware(1, gib=14.56), device_has_bf16=False),
    hardware(1, 22.03),
    hardware(1, 23.5),
)
ATTENTION = ["k_proj", "o_proj", "q_proj", "v_proj"]
TINKERS = {"target_modules": ["all-attention", "all-mlp", "lm_head"]}


def plan(model, machine, inference=None, training=None, **options):
    if isinstance(model, Path):
        model = Outline(model.name, size_of(read_config(model)[0], read_shapes(model)))
    config = ServerConfig.parse({"inference": {"command": ["sh"]} | (inference or {}), "training": training})
    machine = recent_gpus(machine) if isinstance(machine, str) else machine
    model = outline(model) if isinstance(model, str) else model
    return plan_for(config, model, machine, RunOptions.parse({"lora": True} | options))


def batches(planned):
    return planned.micro_batches_beside(planned.workers)


def fullest(planned):
    """The most bytes that a device holds for the trainer and any worker beside it."""
    workers, trainer = planned.workers, planned.trainer
    shared, resident = trainer.layout.shares_devices, trainer.resident_bytes - workers.setup.lent_bytes
    in_a_step = resident + trainer.step_bytes(batches(planned)) + shared * workers.bytes_during_steps
    return max(in_a_step, workers.bytes_between_steps + shared * resident)


def command(planned, tmp_path):
    engine = planned.workers.setup.engine
    return engine.command(Path("model"), planned.workers, ("127.0.0.1", 1), "key", tmp_path / "x").words


@pytest.mark.parametrize(
    ("model", "machine", "engine", "dtype"),
    [
        ("Qwen3-4B", RTX_4090, "sglang", "bfloat16"),
        ("Qwen3-4B", L4, "sglang", "bfloat16"),
        ("Qwen3-8B", "2x24", "sglang", "bfloat16"),
        ("Qwen3-8B", "1x80", "sglang", "bfloat16"),
        ("Qwen3-30B-A3B", "2x80", "sglang", "bfloat16"),
        ("Qwen3-1.7B", T4, "builtin", "float16"),
        ("SmolLM2-1.7B", T4, "builtin", "float16"),
    ],
)
def test_lora_and_a_models_name_are_enough(model, machine, engine, dtype):
    planned = plan(model, machine)
    assert (planned.workers.setup.engine.name, planned.workload.dtype) == (engine, dtype)
    assert fullest(planned) < planned.trainer.layout.worker_memory


def test_only_the_layers_that_are_adapted_are_counted():
    # Per layer and rank, q and o have 2048 + 4096 numbers, and k and v 2048 + 512.
    attention = plan("Qwen3-30B-A3B", "2x80", lora_config={"target_modules": ["all-attention"]})
    assert attention.trainer.adapter_parameters == 48 * 16 * 2 * (6144 + 2560)
    only_q = plan("Qwen3-8B", "2x80", lora_config={"r": 4, "target_modules": ["q_proj"]})
    assert only_q.trainer.adapter_parameters == 36 * 4 * 8192


@pytest.mark.parametrize(
    ("model", "machine"), [("Qwen3-8B", "1x80"), ("Qwen3-8B", "2x24"), ("Qwen3-4B", "1x48")]
)
def test_the_chosen_micro_batch_computes_a_long_prompt_once(model, machine):
    batch = [TrainingSequence([Turn.of([1] * 1500, [own] * 200)], floats(1)) for own in range(2, 50)]
    pieces = Packer(batch).pack(batches(plan(model, machine)).tokens).pieces
    assert sum(map(len, pieces.values())) == 1500 + 48 * 199


def test_what_the_user_has_set_stays():
    small = batches(plan("Qwen3-8B", "2x80", micro_batch_tokens=300))
    assert (small.tokens, small.recomputed, small.held_tokens) == (300, 0, 1800)
    large = batches(plan("Qwen3-8B", "2x80", micro_batch_tokens=32768))
    assert (large.tokens, large.recomputed > 0.8) == (32768, True)
    assert batches(plan("Qwen3-0.6B", "2x80", gradient_checkpointing=True)).recomputed == 1
    plain = batches(plan("Qwen3-8B", "2x24", gradient_checkpointing=False))
    assert (plain.recomputed > 0, plain.tokens < batches(plan("Qwen3-8B", "2x24")).tokens) == (False, True)


def test_a_gpu_takes_few_passes_and_recomputes_only_the_layers_that_memory_asks_for():
    roomy, shared, tight = (
        batches(plan("Qwen3-8B", machine, {"engine": "builtin"})) for machine in ("2x80", "1x76", "1x48")
    )
    assert (roomy.tokens, roomy.recomputed) == (8192, 0)
    assert (shared.tokens, 0.3 < shared.recomputed < 0.7) == (8192, True)
    assert shared.recomputed < tight.recomputed
    # A smaller model needs more tokens to keep the GPU as busy as Python.
    assert batches(plan("Qwen3-1.7B", "1x80")).tokens > 8192


def test_the_built_in_worker_takes_large_prefills_where_they_leave_a_good_cache(tmp_path):
    def has_them(model, machine):
        return "--chunked-prefill-size" in command(plan(model, machine, {"engine": "builtin"}), tmp_path)

    assert [has_them("Qwen3-8B", "1x80"), has_them("Qwen3-4B", "1x16")] == [True, False]


def test_a_cpu_checkpoints_only_when_it_must():
    chosen = batches(plan("Qwen3-0.6B", replace(hardware(), memory=24 * GIB)))
    assert (chosen.tokens, chosen.checkpointing, 3000 < chosen.held_tokens < 6 * 768) == (768, False, True)
    assert batches(plan("SmolLM2-1.7B", replace(hardware(), memory=19 * GIB))).checkpoints_some_layers


def test_a_larger_prefill_in_the_users_flags_gets_a_larger_reserve(tmp_path):
    def fraction(*args):
        words = command(plan("Qwen3-4B", "2x48", {"args": list(args)}), tmp_path)
        return float(words[words.index("--mem-fraction-static") + 1])

    assert (fraction("--chunked-prefill-size=2048") - fraction("--chunked-prefill-size", "16384")) * 47 > 19


@pytest.mark.parametrize(
    "args",
    ["--mem-fraction-static .6", "--max-loras-per-batch 8 --max-lora-rank 256", "--chunked-prefill-size -1"],
)
def test_flags_that_leave_no_cache_are_refused(args):
    with pytest.raises(InvalidInput, match="does not fit"):
        plan("Qwen3-8B", "2x24", {"engine": "sglang", "args": args})


def test_a_cache_that_is_shorter_than_the_runs_sequences_is_pointed_out():
    for model, machine in [("Qwen3-4B", "1x16"), ("Qwen3-8B", "2x24")]:
        warning = plan(model, machine, max_completion_length=40_000).warnings[-1]
        assert warning.startswith("rollouts of 40,000 tokens may fail, because the cache has room for only")


@pytest.mark.parametrize("machine", ["1x42", "1x45", "1x80"])
def test_a_second_run_shares_a_gpu_that_has_room_for_a_fair_cache(machine):
    planned = plan("Qwen3-8B", machine)
    pool = planned.pool_for(SimpleNamespace())
    assert pool.suits(pool, planned.trainer.adapter_bytes)


def test_one_gpu_is_split_and_the_cache_is_released_only_when_needed():
    roomy, tight = plan("Qwen3-8B", "1x80").workers, plan("Qwen3-8B", "1x42").workers
    assert (roomy.releases_cache, tight.releases_cache) == (False, True)
    kept = plan("Qwen3-8B", "1x42", {"release_cache": False}).workers
    assert (kept.releases_cache, kept.cache_tokens < tight.cache_tokens) == (False, True)
    assert plan("Qwen3-8B", "1x80", {"release_cache": True}).workers.releases_cache
    assert not plan("Qwen3-8B", "1x42", {"engine": "builtin"}).workers.releases_cache
    assert not plan("Qwen3-8B", "2x80").workers.shares_the_device


def test_workers_suit_another_run_only_if_it_fits_beside_them_and_the_runs_that_they_have():
    model = SimpleNamespace()
    first = plan("Qwen3-8B", "1x80")
    pool = first.pool_for(model)
    other = plan("Qwen3-8B", "1x80", lora_config={"r": 64}, micro_batch_tokens=1024).pool_for(model)
    assert pool.suits(other, first.trainer.adapter_bytes)
    assert not pool.suits(other, 40 * first.trainer.adapter_bytes)
    assert not pool.suits(
        plan("Qwen3-8B", "1x80", micro_batch_tokens=5000, gradient_checkpointing=False).pool_for(model)
    )
    assert not pool.suits(plan("Qwen3-8B", "1x80", lora_config={"r": 128}).pool_for(model))


@pytest.mark.parametrize(
    ("model", "adapter", "targets", "left_out"),
    [
        ("Qwen3-8B", {}, "all-linear", None),
        ("Qwen3.5-9B", {}, sorted([*ATTENTION, "down_proj", "gate_proj", "up_proj"]), "in_proj_qkv"),
        ("Qwen3.5-35B-A3B", TINKERS, [*ATTENTION, "lm_head", "experts"], "in_proj_qkv"),
        ("Qwen1.5-MoE-A2.7B", {}, [*ATTENTION, "experts"], "shared_expert_gate"),
        ("gpt-oss-20b", {}, "all-linear", "experts"),
        ("LFM2-1.2B", {}, ["k_proj", "q_proj", "v_proj"], "w1"),
    ],
)
def test_default_targets_are_those_that_the_engine_serves(model, adapter, targets, left_out):
    planned = plan(model, "2x96", lora_config=adapter)
    assert planned.trainer.options.adapter.target_modules == targets
    named = [each.startswith("the adapter leaves out") and left_out in each for each in planned.warnings]
    assert named == [True] * bool(left_out)
    builtin = plan(model, "2x96", {"engine": "builtin"}, lora_config=adapter)
    asked = adapter.get("target_modules", "all-linear")
    with_experts = [*adapter.get("target_modules", ["all-attention", "all-mlp"]), "experts"]
    is_mixture = "experts" in targets or left_out == "experts"
    assert builtin.trainer.options.adapter.target_modules == (with_experts if is_mixture else asked)


@pytest.mark.parametrize(
    ("model", "machine", "options", "cause"),
    [
        ("Qwen3-0.6B", "2x80", {"bf16": False}, "in float32"),
        ("Qwen3.5-0.8B", "2x80", {"lora_config": {"target_modules": ["in_proj_qkv"]}}, "on in_proj_qkv"),
        ("Gemma-3-4B", "2x80", {"lora_config": TINKERS}, "on lm_head"),
        ("Qwen3_5ForCausalLM", "2x80", {}, "of Qwen3_5ForCausalLM"),
        ("SmolLM3ForCausalLM", "2x80", {}, "of SmolLM3ForCausalLM"),
        ("Gemma4ForCausalLM", "2x80", {}, "of Gemma4ForCausalLM"),
        ("gpt2", "2x80", {}, "on c_attn, c_fc, c_proj"),
    ],
)
def test_what_sglang_cannot_serve_gets_the_builtin_worker_or_a_refusal(
    tiny_model, model, machine, options, cause
):
    model = tiny_model(model) if model == "gpt2" else model
    planned = plan(model, machine, **options)
    assert planned.workers.setup.engine.name == "builtin"
    assert cause in planned.warnings[0]
    with pytest.raises(InvalidInput, match=f"{cause}.*inference.engine: builtin"):
        plan(model, machine, {"engine": "sglang"}, **options)


def test_an_old_gpu_refuses_sglang_and_trains_full_weights_in_fp32(tiny_model):
    with pytest.raises(InvalidInput, match="older than Ampere"):
        plan("Qwen3-0.6B", T4, {"engine": "sglang"})
    assert plan(tiny_model("llama"), T4, lora=False).workload.dtype == "float32"


def test_heads_that_do_not_divide_among_the_gpus_are_refused():
    with pytest.raises(InvalidInput, match="among 4 GPUs"):
        plan("Phi-4", "8x80", {"tensor_parallel": 4})


@pytest.mark.parametrize(
    ("machine", "options", "advice"),
    [
        (hardware(8), {"lora": False}, "lora: true"),
        (hardware(1, gib=20), {}, "use more GPUs"),
        (hardware(2, gib=24), {"gradient_checkpointing": False, "micro_batch_tokens": 2048}, "checkpointing"),
        (hardware(2, gib=24), {"micro_batch_tokens": 16384}, "lower micro_batch_tokens"),
        (hardware(2, gib=16), {}, "tensor_parallel"),
        (hardware(), {}, "smaller model"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_with_figures_and_advice(machine, options, advice):
    with pytest.raises(InvalidInput, match=rf"needs about \d+\.\d GiB .* GiB is usable.*{advice}"):
        plan("Qwen3-8B", machine, **options)


def test_a_side_that_was_given_the_others_gpu_is_told_to_take_its_own():
    with pytest.raises(InvalidInput, match="separate GPUs"):
        plan("Qwen3-8B", "2x20", {"gpu_ids": 0}, {"gpu_ids": 0})


def test_a_target_that_is_no_linear_layer_is_refused():
    with pytest.raises(InvalidInput, match="embed_tokens is not one"):
        plan("Qwen3-8B", "2x80", lora_config={"target_modules": ["q_proj", "embed_tokens"]})


def test_fsdp_lets_full_weights_fit_that_one_gpu_cannot_hold():
    def planned(ranks, **options):
        return plan(
            "Qwen3-8B", hardware(8), training={"fsdp": True, "processes": ranks}, lora=False, **options
        )

    assert batches(planned(4)).checkpointing
    for ranks, advice in {1: "more GPUs with training.fsdp", 2: "more GPUs, or"}.items():
        with pytest.raises(InvalidInput, match=advice):
            planned(ranks, micro_batch_tokens=2048, gradient_checkpointing=False)


def test_mps_keeps_to_its_recommended_memory():
    mac = replace(hardware(), device="mps", device_has_bf16=True, mps_memory=int(10.67 * GIB))
    planned = plan("Qwen3-1.7B", mac)
    trainer = planned.trainer.resident_bytes + planned.trainer.step_bytes(batches(planned))
    assert trainer + planned.workers.bytes_during_steps < mac.mps_memory
    with pytest.raises(InvalidInput, match=r"7\.6 GiB is usable"):
        plan("Qwen3-1.7B", replace(mac, mps_memory=8 * GIB))


def test_disk_space_follows_the_models_size():
    assert plan("Qwen3-4B", "2x80", lora=False).disk_bytes == 28 * 4_022_468_096
    assert plan("Qwen3-4B", "2x80").disk_bytes < GIB


def test_the_table_in_the_docs_is_the_planners():
    assert table() in (Path(__file__).parents[3] / "docs" / "deploying.md").read_text()


def plan_with_teacher(model, teacher, gpus, **options):
    config = ServerConfig.parse({"inference": {"command": ["sh"]}})
    layout, size = plan_layout(config, recent_gpus(gpus)), outline(teacher or model).size
    described = Teacher(
        size.context_length, 0, 40_000_000, size.parameters if teacher else 0, size.layer_activations
    )
    planner = Planner(layout, engines_for(config.inference, layout), None)
    return planner.plan(outline(model).size, RunOptions.parse({"lora": True} | options), described)


def test_a_teacher_is_planned_into_memory_or_the_run_is_refused():
    alone = plan("Qwen3-1.7B", "1x24")
    adapter, other = (plan_with_teacher("Qwen3-1.7B", teacher, "1x24") for teacher in (None, "Qwen3-4B"))
    added = [(each.trainer.resident_bytes - alone.trainer.resident_bytes) / GIB for each in (adapter, other)]
    assert added == pytest.approx([0.07, 7.57], abs=0.02)
    assert other.workers.cache_tokens < 0.6 * alone.workers.cache_tokens
    with pytest.raises(InvalidInput, match=r"15\.3 for the teacher.*use a smaller teacher"):
        plan_with_teacher("Qwen3-1.7B", "Qwen3-8B", "1x24")


def test_full_weights_have_room_for_a_hints_teacher_only_where_a_second_copy_fits():
    assert plan("Qwen3-4B", "1x24").has_room_to_read_hints(with_reference=True)
    assert plan("Qwen3-4B", "2x80", lora=False).has_room_to_read_hints(with_reference=True)
    assert not plan("Qwen3-4B", "2x75", lora=False).has_room_to_read_hints(with_reference=True)
    with pytest.raises(InvalidInput, match="does not fit"):
        plan_with_teacher("Qwen3-4B", None, "2x75", lora=False)


@pytest.mark.parametrize(
    ("engine", "options", "expected"),
    [
        ("sglang", {}, False),
        ("sglang", {"fp32_head": True}, True),
        ("builtin", {"fp32_head": True}, True),
        ("builtin", {"fp32_head": True, "bf16": False}, False),
    ],
)
def test_workers_get_an_fp32_head_where_they_compute_in_16_bits(engine, options, expected, tmp_path):
    planned = plan("Qwen3-1.7B", "1x80", {"engine": engine}, **options)
    assert ("--enable-fp32-lm-head" in command(planned, tmp_path)) == expected


def test_an_fp32_head_has_no_adapter_nor_a_slot_for_one_which_would_make_sglang_ignore_it(tmp_path):
    assert "lm_head" in command(plan("Qwen3-1.7B", "1x80"), tmp_path)
    assert "lm_head" not in command(plan("Qwen3-1.7B", "1x80", fp32_head=True), tmp_path)
    with pytest.raises(InvalidInput, match="fp32_head cannot be combined with an adapter on lm_head"):
        plan("Qwen3-1.7B", "1x80", fp32_head=True, lora_config={"target_modules": ["lm_head"]})
