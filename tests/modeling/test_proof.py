"""Which models take trees."""

import pytest
import torch
import transformers

from arbor.errors import InvalidInput
from arbor.modeling import proof
from arbor.modeling.model import LanguageModel
from arbor.modeling.stretches import Stretches
from tests import tiny

CPU = torch.device("cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss", "gemma2", *tiny.HYBRIDS])
def test_hybrids_capped_scores_and_sinks_pass(tiny_model, kind, dtype):
    model = LanguageModel(tiny_model(kind), dtype, CPU)
    assert (model.takes_trees, model.recurrent) == (True, kind in tiny.HYBRIDS)


def test_a_recurrence_that_arbor_does_not_know_takes_rows_even_if_its_logits_seem_right(
    tmp_path, monkeypatch, caplog
):
    """Jamba's convolution is known, and its scan is not."""
    layers = {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1}
    config = transformers.AutoConfig.for_model("jamba", **tiny.SHAPE | layers)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    monkeypatch.setattr(proof, "_agree", lambda *_: True)
    assert not LanguageModel(tmp_path, torch.float32, CPU).takes_trees
    assert "mixes tokens in a way of its own" in caplog.text


def test_a_kernel_that_drops_the_state_it_is_given_is_found_out(tiny_model, monkeypatch, caplog):
    side_by_side = Stretches.side_by_side
    monkeypatch.setattr(
        Stretches, "side_by_side", lambda self, kernel, _, *x: side_by_side(self, kernel, None, *x)
    )
    assert not LanguageModel(tiny_model("qwen3_5_text"), torch.float32, CPU).takes_trees
    assert "a tree changes its logits" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_attends_to_later_tokens_is_refused(tmp_path, dtype):
    """EmbeddingGemma is such a model, and loads as Gemma 3."""
    tiny.make_model(tmp_path, "gemma3_text", use_bidirectional_attention=True)
    with pytest.raises(InvalidInput, match="no causal language model"):
        LanguageModel(tmp_path, dtype, CPU)
