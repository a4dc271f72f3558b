"""Writes a model with an adapter merged into it: `DTYPE MODEL ADAPTER DESTINATION`. ADAPTER may be empty."""

import sys
from pathlib import Path

import torch
import transformers
from torch import nn

from arbor.modeling.adapters import Adapter, read_adapter
from arbor.modeling.model import DTYPES, LanguageModel


def _forget_wrapper(module: nn.Module) -> None:
    """transformers would save a text model under the names that it had beside a vision tower.

    SGLang finds none of those in a model whose config is text only.
    """
    if conversions := vars(module).get("_weight_conversions"):
        conversions[:] = [
            each for each in conversions if getattr(each, "prefix_to_remove", None) != "language_model"
        ]


def main(dtype: str, folder: str, adapter_folder: str, destination: str) -> None:
    model = LanguageModel(Path(folder), torch.float32, torch.device("cpu"))
    adapter = read_adapter(Path(adapter_folder), model.linear_layers) if adapter_folder else Adapter()
    for layer, (down, up) in adapter.matrices.items():
        change = adapter.scale * up @ down
        # A new tensor, so that a head leaves the embeddings that it was tied to as they are.
        layer.weight = nn.Parameter(
            layer.get_parameter("weight") + (change if isinstance(layer, nn.Linear) else change.T)
        )
        if layer is model.head:
            model.module.config.tie_word_embeddings = model.config.tie_word_embeddings = False
    if model.module.config is model.config:
        _forget_wrapper(model.module)
    model.module.to(DTYPES[dtype]).save_pretrained(destination)
    transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False).save_pretrained(destination)


if __name__ == "__main__":
    main(*sys.argv[1:])
