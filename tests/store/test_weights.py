"""Folders that would kill an SGLang worker, or that it would silently not load."""

import pytest
from safetensors.torch import load_file, save_file

from arbor.errors import InvalidInput
from arbor.protocol.messages import Lora, Publish
from arbor.store.adapters import check_adapter
from arbor.store.weights import check_full_weights, read_shapes
from tests import tiny
from tests.training import NAME, make_rank


def rewrite(change):
    return lambda file: save_file(change(load_file(file)), file)


DAMAGE = {
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-100]),
    "wrong shape": rewrite(lambda tensors: {name: tensor[1:].clone() for name, tensor in tensors.items()}),
    "wrong names": rewrite(lambda tensors: {f"base_model.model.{name}": t for name, t in tensors.items()}),
    "partial": rewrite(lambda tensors: dict(list(tensors.items())[:-1])),
    "absent": lambda file: file.unlink(),
}
KINDS = [(None, check_full_weights), (Lora(4, 8), check_adapter)]


@pytest.mark.parametrize(("lora", "check"), KINDS, ids=["full", "lora"])
@pytest.mark.parametrize("kind", [*tiny.TREE_MODELS, *tiny.ROW_MODELS])
def test_what_the_trainer_publishes_passes_and_damage_does_not(tiny_model, tmp_path, kind, lora, check):
    make_rank(tiny_model(kind), lora).perform(Publish(NAME, str(tmp_path)), [])
    base, (file,) = read_shapes(tiny_model(kind)), tmp_path.glob("*.safetensors")
    check(tmp_path, base)
    whole = file.read_bytes()
    for damage in DAMAGE.values():
        file.write_bytes(whole)
        damage(file)
        with pytest.raises(InvalidInput, match=str(tmp_path)):
            check(tmp_path, base)
