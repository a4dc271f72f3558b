"""Base models in 4 bits, against transformers with bitsandbytes and PEFT."""

import peft
import pytest
import torch
import transformers

from arbor.modeling import merging
from arbor.modeling.model import DTYPES, LanguageModel
from arbor.modeling.reading import CPU, read_module
from arbor.protocol.messages import Forward, ForwardBackward, Lora, Publish
from arbor.sampling.models.outline import outline_of
from arbor.store.weights import read_shapes
from tests import tiny
from tests.trainer.test_trainer import PPO, gradient_of_rows, irregular_sequences
from tests.training import NAME, gradient, make_rank, relative_error


def in_4_bits(folder, **settings):
    """Without the kernel that bitsandbytes has for some CPUs, which rounds to bf16 and has no gradient."""
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, **{"bnb_4bit_quant_type": "nf4"} | settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=settings, device_map="cpu"
    )
    for layer in model.modules():
        vars(layer)["support_avx512bf16_for_cpu"] = False
    return model


def publish_in_4_bits(base, folder, **settings):
    model = in_4_bits(base, **{"bnb_4bit_use_double_quant": True} | settings)
    model.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("kind", "published"),
    [("llama", False), ("gpt2", False), ("qwen3_5_text", False), ("qwen2_moe", False), ("qwen3", True)],
)
def test_gradient_logprobs_and_merged_model_are_those_of_peft_on_the_same_weights(
    tiny_model, tmp_path, kind, published
):
    folder, batch = tmp_path / "base" if published else tiny_model(kind), irregular_sequences()
    model = publish_in_4_bits(tiny_model(kind), folder) if published else in_4_bits(folder)
    rank = make_rank(folder, Lora(4, 8), budget=100, quantization=None if published else "nf4")
    for operation in (ForwardBackward(NAME, PPO), Publish(NAME, str(tmp_path))):
        rank.perform(operation, batch)
    adapted = peft.PeftModel.from_pretrained(model, tmp_path, is_trainable=True).eval()
    theirs = {name.replace(".default", ""): each for name, each in gradient_of_rows(adapted, batch).items()}
    assert relative_error(gradient(rank), theirs) < 1e-4

    (turn,) = batch[0].turns
    expected = tiny.logprobs(adapted, turn.prompt, turn.completion, turn.temperature).tolist()
    assert rank.perform(Forward(NAME), batch).logprobs[0] == pytest.approx(expected, abs=1e-4)
    merging.main("float32", "nf4", str(folder), str(tmp_path), str(folder), str(tmp_path / "merged"))
    merged = tiny.logprobs(tiny.load(tmp_path / "merged"), turn.prompt, turn.completion, turn.temperature)
    assert merged.tolist() == pytest.approx(expected, abs=1e-4)
    assert read_shapes(tmp_path / "merged") == read_shapes(folder) == read_shapes(tiny_model(kind))


@pytest.mark.parametrize(
    ("kind", "skipped"), [("qwen3", None), ("qwen2_moe", None), ("qwen3", ["lm_head", "model.layers.1.mlp"])]
)
def test_the_weights_take_what_was_planned(tiny_model, tmp_path, kind, skipped):
    folder = tmp_path if skipped else tiny_model(kind)
    if skipped:
        publish_in_4_bits(tiny_model(kind), folder, llm_int8_skip_modules=skipped)
    model = LanguageModel(folder, DTYPES["bfloat16"], CPU, "nf4")
    held = sum(each.nbytes for each in [*model.module.parameters(), *model.module.buffers()])
    assert outline_of(str(folder)).size.quantised("nf4").weight_bytes("bfloat16") == pytest.approx(
        held, rel=0.002
    )


def test_every_precision_has_the_same_codes(tiny_model):
    wide, narrow = (read_module(tiny_model("qwen3"), DTYPES[each], "nf4") for each in ("float32", "bfloat16"))
    codes = {name: each for name, each in wide.state_dict().items() if each.dtype == torch.uint8}
    assert [narrow.state_dict()[name].equal(each) for name, each in codes.items()] == [True] * 14
    assert {each.dtype for each in narrow.parameters()} == {torch.uint8, torch.bfloat16}
