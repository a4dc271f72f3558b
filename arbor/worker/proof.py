"""Checks the worker's fast paths at load, by comparing them with the plain paths on made-up sequences."""

import gc
from concurrent.futures import Future

import torch
from torch import Tensor

from arbor.modeling.adapters import Adapter
from arbor.modeling.fast_paths import PROBE_TOKENS, require_agreement
from arbor.modeling.model import LanguageModel
from arbor.modeling.small_operations import compile_small_operations
from arbor.modeling.tensors import empty_cache
from arbor.worker.forward_passes import GRAPHS
from arbor.worker.row import KERNEL
from arbor.worker.sequence import GenerateRequest, SamplingParams, Sequence
from arbor.worker.tree_runner import TreeRunner

_RANK = 8


@torch.inference_mode()
def prove_fast_paths(model: LanguageModel) -> None:
    paths, adapter = model.fast_paths, _random_adapter(model)
    compile_small_operations(model.module, paths)
    with paths.proving():
        expected = _logits(model, adapter)
    if KERNEL in paths.proven:
        paths.prove(GRAPHS, lambda: require_agreement(_logits(model, adapter), expected, model.dtype))
    model.adapter = Adapter()
    gc.collect()  # The trial runs' caches and CUDA graphs are held in reference cycles.
    empty_cache(model.device)


def _logits(model: LanguageModel, adapter: Adapter) -> Tensor:
    """Logits of two decoding steps, for two prompts with a shared prefix and a third without the adapter."""
    tokens = [3 + index % 29 for index in range(PROBE_TOKENS)]
    prompts = [(tokens, adapter), (tokens[:70] + tokens[:9], adapter), (tokens[5:12], Adapter())]
    params = SamplingParams(max_new_tokens=3)
    sequences = [
        Sequence(GenerateRequest(input_ids=prompt, sampling_params=params), own, Future(), lane=lane)
        for lane, (prompt, own) in enumerate(prompts)
    ]
    runner, steps = TreeRunner(model, 2 * PROBE_TOKENS), list[Tensor]()
    while len(steps) < params.max_new_tokens:
        if ready := runner.advance(sequences):
            advanced, logits = ready
            steps.append(logits)
            for sequence in advanced:
                sequence.tokens.append(tokens[len(steps) + 4 * sequence.lane])
    return torch.cat(steps[1:])


def _random_adapter(model: LanguageModel) -> Adapter:
    """An adapter on every linear layer, which changes each output by about a tenth of the input's size."""
    adapter = Adapter(scale=0.1)
    generator = torch.Generator(model.device).manual_seed(0)
    for layer in model.linear_layers.values():
        down, up = (
            torch.randn(shape, generator=generator, device=model.device)
            .mul_(shape[-1] ** -0.5)
            .to(layer.like)
            for shape in layer.matrix_shapes(_RANK)
        )
        adapter.matrices[layer] = down, up
    return adapter
