"""Prints the shapes of a model's tensors as JSON. Its argument is a folder, of which it reads config.json."""

import json
import sys
from typing import Any

import torch
import transformers


def shapes_of(folder: str) -> dict[str, list[int]]:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # A multimodal model is built with its vision tower, so that the shapes are those in its files.
    has_vision = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    kind: Any = transformers.AutoModelForImageTextToText if has_vision else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        module = kind.from_config(config, trust_remote_code=False)
    return {name: list(parameter.shape) for name, parameter in module.named_parameters()}


if __name__ == "__main__":
    print(json.dumps(shapes_of(sys.argv[1])))
