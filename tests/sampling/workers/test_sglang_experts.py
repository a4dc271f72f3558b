"""Adapters on a mixture's experts in SGLang, against PEFT."""

import itertools
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from arbor.errors import InvalidInput
from arbor.modeling.adapters import load_matrices
from arbor.protocol.filenames import ADAPTER_WEIGHTS
from arbor.sampling.workers.engines.sglang_adapters import WITH_EXPERTS, readable_folder
from arbor.store.adapters import check_adapter
from arbor.store.weights import read_shapes
from scripts.published import config_of
from tests import tiny
from tests.runs.checkpoints.test_foreign_adapters import check_equals_peft, make
from tests.runs.planning.test_planner import command, plan
from tests.runs.planning.test_plans_on_sglang import ask_sglang
from tests.servers import SGLANG_VERSIONS, Server, ok, sglang_command

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

INTERPRETED = Path(__file__).parents[2] / "sglang_interpreted.py"
QWENS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
SHARED = {"shared_expert_intermediate_size": 160}
# A dense layer comes first, and the routed experts are scaled beside a shared one.
DEEPSEEKS = {"n_routed_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
DEEPSEEKS |= {"n_shared_experts": 1, "routed_scaling_factor": 2.5, "num_key_value_heads": 4}
LATENT = {"kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 16}
HYBRID = tiny.TREE_MODELS["qwen3_5_text"] | {"num_hidden_layers": 4, "layer_types": None}
VISION = {"depth": 1, "num_heads": 2, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 64}
ON_A_CPU = {
    "DeepseekV3ForCausalLM": DEEPSEEKS | LATENT,
    "Glm4MoeForCausalLM": DEEPSEEKS,
    "GraniteMoeForCausalLM": {},
    "GraniteMoeSharedForCausalLM": {"shared_intermediate_size": 160},
    "MixtralForCausalLM": {},
    "OlmoeForCausalLM": {"num_experts": 6, "num_experts_per_tok": 2, "num_key_value_heads": 4},
    "Qwen2MoeForCausalLM": QWENS | SHARED,
    "Qwen3MoeForCausalLM": QWENS,
}
# SGLang's attention for the further ones needs a GPU.
MIXTURES = ON_A_CPU | {
    "GraniteMoeSWAForCausalLM": {"shared_intermediate_size": 160},
    "Qwen3_5MoeForConditionalGeneration": QWENS | SHARED | HYBRID,
}
TARGETS = {"target_modules": ["o_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


def make_mixture(folder, architecture):
    """The folders of a tiny model, and of PEFT's adapter on its experts."""
    shape = tiny.SHAPE | MIXTURES[architecture]
    if architecture.endswith("ConditionalGeneration"):
        shape = {"text_config": shape, "vision_config": VISION}
    torch.manual_seed(0)
    model = getattr(transformers, architecture)(config_of(architecture, **shape))
    for part in (model, tiny.make_tokenizer()):
        part.save_pretrained(folder / "base")
    return folder / "base", Path(make(folder / "adapter", folder / "base", use_rslora=True, **TARGETS))


def converted(base, adapter):
    shapes = read_shapes(base)
    return readable_folder(check_adapter(adapter, shapes), shapes, adapter.with_name("converted"))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sglang_is_given_each_experts_matrices_bit_for_bit(tmp_path, dtype):
    base, adapter = make_mixture(tmp_path, "Qwen3MoeForCausalLM")
    file = adapter / ADAPTER_WEIGHTS
    save_file({name: each.to(dtype) for name, each in load_file(file).items()}, file)
    expected = {
        name.replace("experts.lora", "experts.down_proj.lora").replace("base_layer", "gate_up_proj"): each
        for name, each in load_matrices(file, 4).items()
    }
    given = load_file(converted(base, adapter) / ADAPTER_WEIGHTS)
    torch.testing.assert_close(given, expected, rtol=0, atol=0)


def test_only_a_run_on_the_experts_has_slots_for_them(tmp_path):
    whole, attention = (
        plan("Qwen3-30B-A3B", "2x96", lora_config={"target_modules": targets})
        for targets in ("all-linear", ["all-attention"])
    )
    for planned, has_experts, rank in [(whole, True, "16"), (attention, False, "64")]:
        words = command(planned, tmp_path)
        assert ("experts" in planned.workers.setup.serves.adapter_layers) is has_experts
        assert {word in words for word in ("gate_up_proj", "down_proj", "triton")} == {has_experts}
        assert dict(itertools.pairwise(words))["--max-lora-rank"] == rank
    assert not attention.workers.setup.serves.covers(whole.workload)


@pytest.mark.parametrize(
    ("model", "args"), [("gpt-oss-20b", ""), ("Qwen3-30B-A3B", "--lora-target-modules q_proj k_proj v_proj")]
)
def test_experts_are_refused_in_another_family_or_under_the_users_own_targets(model, args):
    with pytest.raises(InvalidInput, match="not known to serve an adapter on experts"):
        plan(model, "2x96", {"engine": "sglang", "args": args}, lora_config={"target_modules": ["experts"]})


def changes_by_peft(base, adapter):
    model = tiny.load(base)
    before = {name: each.clone() for name, each in model.named_parameters() if ".experts." in name}
    merged = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
    return [merged.get_parameter(name).detach() - each.detach() for name, each in before.items()]


def first_ranks_share(changes, devices):
    """Tensor parallelism divides the width of each expert."""
    for first, second in zip(changes[::2], changes[1::2], strict=True):
        yield torch.cat([half.chunk(devices, 1)[0] for half in first.chunk(2, 1)], 1)
        yield second.chunk(devices, 2)[0]


@pytest.mark.sglang
@pytest.mark.long
@pytest.mark.parametrize("release", SGLANG_VERSIONS)
def test_the_slots_of_every_served_family_hold_the_changes_that_peft_makes(tmp_path, release):
    cases, expected = [], {}
    for architecture in WITH_EXPERTS:
        base, adapter = make_mixture(tmp_path / architecture, architecture)
        folder, changes = converted(base, adapter), changes_by_peft(base, adapter)
        for devices in (1, 2):
            planned = plan(
                base,
                "4x80",
                {"tensor_parallel": devices},
                lora_config={"target_modules": ["o_proj", "experts"]},
            )
            flags = [*command(planned, tmp_path)[1:], "--model-path", str(base), "--dtype", "float32"]
            cases.append({"flags": flags, "gpu_bytes": 80 * 2**30, "folder": str(folder)})
            expected[architecture, devices] = list(first_ranks_share(changes, devices))
    answers = dict(zip(expected, ask_sglang(release, cases, tmp_path), strict=True))
    assert not {point: answer["error"] for point, answer in answers.items() if "error" in answer}
    held = {point: list(map(torch.tensor, answer["changes"])) for point, answer in answers.items()}
    assert all(expected.values())
    torch.testing.assert_close(held, expected)


@pytest.fixture(scope="module", params=SGLANG_VERSIONS)
def interpreted(request, tmp_path_factory):
    folder, (launcher,) = tmp_path_factory.mktemp("sglang"), sglang_command(request.param)
    script = Path(launcher).read_text().replace("-m sglang.launch_server", f"-P {INTERPRETED}")
    (folder / "launcher").write_text(script)
    # The slots have room for a higher rank than the adapter's.
    args = "--max-lora-rank 8 --skip-server-warmup"
    inference = {"engine": "sglang", "command": ["bash", str(folder / "launcher")], "args": args}
    with Server(folder, {"inference": inference}) as server:
        yield server


@pytest.mark.sglang
@pytest.mark.long
@pytest.mark.parametrize("architecture", ON_A_CPU)
def test_sglangs_kernels_give_pefts_logprobs(interpreted, tmp_path, architecture):
    base, adapter = make_mixture(tmp_path, architecture)
    try:
        check_equals_peft(interpreted, str(adapter), tiny.load(base))
    finally:
        ok(interpreted.http.post("chat/kill", json={}))
