"""Adapters that PEFT made give PEFT's logprobs, or are refused by the name of the setting."""

import dataclasses
import json
import typing
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests import tiny
from tests.jobs import demonstrations, final_of, finished, submit
from tests.servers import ok, refusal

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PROMPT = list(range(40, 52))
ORDINARY = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
INITS = typing.get_args(typing.get_args(typing.get_type_hints(peft.LoraConfig)["init_lora_weights"])[1])
# PEFT can make these only with data or another library, so they are written into an ordinary config.
NEEDS_MORE = {"eva", "corda", "astra", "loftq", "pissa_niter_[number of iters]"}


class Written(typing.NamedTuple):
    value: object


SERVED = [
    ("r", 2),
    ("lora_alpha", 0.5),
    ("use_rslora", True),
    ("lora_dropout", 0.5),
    ("fan_in_fan_out", True),
    ("task_type", None),
    ("inference_mode", Written(False)),
    ("peft_version", Written("0.4.0")),
    ("auto_mapping", Written({"base_model_class": "LlamaForCausalLM", "parent_library": "transformers"})),
    ("revision", "main"),
    ("target_modules", "all-linear"),
    ("target_modules", r".*\.1\.mlp\.(up|down)_proj"),
    ("exclude_modules", ["layers.0.self_attn.q_proj"]),
    ("layers_to_transform", [1]),
    ("layers_to_transform", 0),
    ("bias", "lora_only"),  # These layers have none.
    ("ensure_weight_tying", True),
    ("megatron_core", "another.core"),
    ("qalora_group_size", 8),
    ("use_qalora", True),
    ("runtime_config", Written({"ephemeral_gpu_offload": False})),
    ("loftq_config", Written({"loftq_bits": 4, "loftq_iter": 1})),
    ("eva_config", peft.EvaConfig()),
    ("corda_config", peft.tuners.lora.config.CordaConfig()),
    ("astra_config", peft.tuners.lora.config.AstraConfig()),
    ("lora_ga_config", peft.LoraGAConfig()),
    *(("init_lora_weights", each) for each in (False, "gaussian", Written("eva"), "orthogonal", "nora")),
]
REFUSED = [
    ("peft_type", Written("ADALORA")),
    ("base_model_name_or_path", Written(None)),
    ("target_modules", ["q_proj", "embed_tokens"]),
    ("target_modules", Written(["q_proj"])),
    ("exclude_modules", Written(".*v_proj")),
    ("layers_to_transform", Written([0])),
    ("modules_to_save", ["norm"]),
    ("rank_pattern", {"v_proj": 2}),
    ("alpha_pattern", {"v_proj": 2}),
    ("trainable_token_indices", [41]),
    ("use_dora", True),
    ("alora_invocation_tokens", [49, 50]),
    ("layer_replication", [(1, 2), (0, 1)]),
    ("lora_bias", True),
    ("target_parameters", ["mlp.up_proj.weight"]),
    ("megatron_config", Written({"tensor_model_parallel_size": 2})),
    ("velora_config", {}),
    ("monteclora_config", peft.MontecloraConfig()),
    (
        "use_bdlora",
        peft.BdLoraConfig(target_modules_bd_a=["q_proj"], target_modules_bd_b=["v_proj"], nblocks=2),
    ),
    ("arrow_config", Written({"top_k": 2})),
    ("kasa_config", peft.KasaConfig()),
    ("a_setting_of_a_later_release", Written(True)),
    *(
        ("init_lora_weights", Written(each) if each in NEEDS_MORE else each)
        for each in INITS
        if each not in ("gaussian", "eva", "orthogonal", "nora")
    ),
]


@pytest.fixture(scope="module")
def server(light_server):
    return light_server


def make(folder, base, model=None, **settings):
    torch.manual_seed(0)
    written = {name: each.value for name, each in settings.items() if isinstance(each, Written)}
    config = peft.LoraConfig(**ORDINARY | {name: settings[name] for name in settings.keys() - written.keys()})
    tiny.save_trained(peft.get_peft_model(model or tiny.load(base), config), folder)
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | written))
    return str(folder)


def sample(server, folder):
    body = {"model": folder, "prompt": PROMPT, "max_tokens": 3, "temperature": 0, "ignore_eos": True}
    return server.http.post("completions", json=body | {"logprobs": 0})


def check_equals_peft(server, folder, model):
    plain = tiny.greedy(model, PROMPT, 3)[1]
    expected = tiny.greedy(peft.PeftModel.from_pretrained(model, folder).eval(), PROMPT, 3)[1]
    assert expected != pytest.approx(plain, abs=1e-3)
    served = ok(sample(server, folder))["choices"][0]["logprobs"]["token_logprobs"]
    assert served == pytest.approx(expected, abs=1e-4)
    return served


def test_the_tables_have_every_option():
    tried = {name for name, _ in SERVED + REFUSED} | {"layers_pattern"}  # That one is tried below.
    assert {field.name for field in dataclasses.fields(peft.LoraConfig)} <= tried


@pytest.mark.parametrize(("name", "value"), SERVED)
def test_a_safe_setting_gives_pefts_logprobs(server, llama, tmp_path, name, value):
    check_equals_peft(server, make(tmp_path, llama, **{name: value}), tiny.load(llama))


@pytest.mark.parametrize(("name", "value"), REFUSED)
def test_any_other_is_refused_by_name(server, llama, tmp_path, name, value):
    folder = make(tmp_path / "adapter", llama, **{name: value})
    for response in (sample(server, folder), server.grpo("initialize", model=folder)):
        assert name in refusal(response, 400).replace(folder, "")


def test_trained_biases_are_refused_by_name(server, tiny_model, tmp_path):
    folder = make(tmp_path, tiny_model("qwen2_moe"), bias="all")
    assert "with bias" in refusal(sample(server, folder), 400)


def check_trains_further(server, folder, load):
    """Its checkpoint has the same settings and tensors, and so loads wherever the folder did."""
    before = check_equals_peft(server, folder, load())
    job = submit(server, folder, demonstrations(1), options={"learning_rate": 1e-2}, n_epochs=1)
    final = final_of(server, finished(server, job))
    assert check_equals_peft(server, final, load()) != pytest.approx(before, abs=1e-3)
    old, new = (load_file(Path(each, "adapter_model.safetensors")) for each in (folder, final))
    assert old.keys() == new.keys()
    assert all(torch.allclose(old[name], new[name], atol=0.011) for name in old)
    assert (
        len(
            {
                json.dumps(json.loads(Path(each, "adapter_config.json").read_text()))
                for each in (folder, final)
            }
        )
        == 1
    )


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": r".*\.(q|v)_proj", "use_rslora": True},
        {"layers_to_transform": [1], "layers_pattern": "layers"},
        {"target_modules": "all-linear", "exclude_modules": r".*0\.mlp.*"},
    ],
)
def test_an_ordinary_adapter_trains_further_as_its_folder_describes_it(server, llama, tmp_path, settings):
    check_trains_further(server, make(tmp_path, llama, **settings), lambda: tiny.load(llama))


@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5"])
def test_so_does_one_that_was_made_on_the_class_with_a_vision_tower(server, tmp_path, kind):
    base = tiny.make_multimodal_model(tmp_path / "base", kind)
    load = lambda: transformers.AutoModelForImageTextToText.from_pretrained(base)  # noqa: E731
    check_trains_further(server, make(tmp_path / "adapter", base, load(), target_modules="all-linear"), load)


def test_one_that_was_made_without_the_head_adapts_the_same_layers(server, llama, tmp_path):
    bare = make(tmp_path / "bare", llama, transformers.AutoModel.from_pretrained(llama), task_type=None)
    model = tiny.load(llama)
    peft.PeftModel.from_pretrained(model.model, bare)
    served = ok(sample(server, bare))["choices"][0]["logprobs"]["token_logprobs"]
    assert served == pytest.approx(tiny.greedy(model, PROMPT, 3)[1], abs=1e-4)
    assert served != pytest.approx(tiny.greedy(tiny.load(llama), PROMPT, 3)[1], abs=1e-3)


def test_an_adapter_prompts_with_the_template_in_its_tokenizers_config(server, llama, tmp_path):
    folder = make(tmp_path, llama)
    (tmp_path / "tokenizer_config.json").write_text(
        json.dumps({"chat_template": "!{{ messages[0].content }}"})
    )
    reply = ok(server.chat(folder, max_tokens=1, return_token_ids=True))
    assert tiny.make_tokenizer().decode(reply["prompt_token_ids"]) == "!hello"


def test_a_template_that_needs_the_adapters_own_tokenizer_is_refused(server, llama, tmp_path):
    tokenizer = tiny.make_tokenizer(tiny.CHATML.replace("<|im_end|>", "<END>"))
    tokenizer.add_tokens(["<END>"], special_tokens=True)
    tokenizer.save_pretrained(folder := make(tmp_path, llama))
    assert "<END>" in refusal(sample(server, folder), 400)


def test_a_new_run_can_be_rank_stabilised(server, llama):
    options = {"lora_config": {"r": 4, "use_rslora": True}, "learning_rate": 1e-2}
    final = final_of(server, finished(server, submit(server, llama, demonstrations(1), options=options)))
    assert peft.LoraConfig.from_pretrained(final).use_rslora
    check_equals_peft(server, final, tiny.load(llama))
