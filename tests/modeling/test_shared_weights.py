"""A model that computes with the weights of another."""

import gc
import os
from pathlib import Path

import msgspec
import psutil
import pytest
import torch

from arbor.modeling.model import LanguageModel
from arbor.modeling.reading import CPU
from arbor.protocol.loans import Loan
from tests import tiny

TOKENS = list(range(3, 40))


def logits(model):
    return model.logits(model.sequence_states(TOKENS))


@pytest.mark.parametrize(
    ("kind", "dtype", "quantization"),
    [(kind, torch.float32, None) for kind in [*tiny.TREE_MODELS, *tiny.ROW_MODELS, "gemma3", "qwen3_5"]]
    + [
        ("gemma3_text", torch.bfloat16, None),
        ("qwen3", torch.bfloat16, "nf4"),
        ("gpt2", torch.float32, "nf4"),
    ],
)
def test_owner_and_borrower_compute_as_a_model_of_their_own_does(
    tiny_model, tmp_path, kind, dtype, quantization
):
    folder = tiny.make_multimodal_model(tmp_path, kind) if kind in ("gemma3", "qwen3_5") else tiny_model(kind)
    alone, owner = (LanguageModel(folder, dtype, CPU, quantization, lends=lends) for lends in (False, True))
    loan = msgspec.json.decode(msgspec.json.encode(owner.loan()), type=Loan)
    borrower = LanguageModel(folder, dtype, CPU, loan=loan)
    assert logits(owner).equal(logits(alone))
    assert logits(borrower).equal(logits(alone))
    assert (borrower.takes_trees, list(borrower.linear_layers)) == (
        alone.takes_trees,
        list(alone.linear_layers),
    )


def test_there_is_one_copy_which_goes_with_its_last_user(tiny_model):
    def blocks():
        gc.collect()
        mapped = [each.path for each in psutil.Process().memory_maps(grouped=False)]
        opened = [os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()]
        return sum("arbor-weights" in each for each in mapped + opened)

    before = blocks()
    owner = LanguageModel(tiny_model("llama"), torch.float32, CPU, lends=True)
    borrower = LanguageModel(tiny_model("llama"), torch.float32, CPU, loan=owner.loan())
    # The head is tied to the embeddings, and is held once.
    assert owner.loan().size < 1.01 * 4 * owner.module.num_parameters()
    owner.head.weight.data.zero_()
    assert not borrower.module.get_input_embeddings().weight.any()
    assert blocks() == before + 3
    del owner, borrower
    assert blocks() == before
