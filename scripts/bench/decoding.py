"""The built-in worker's prefill and decoding, with its scheduler and a rank-16 adapter but without HTTP."""

import random
from collections.abc import Iterator
from statistics import median

import torch

from arbor.config.basics import GIB
from arbor.modeling.adapters import Adapter
from arbor.modeling.model import LanguageModel
from arbor.worker.scheduler import Scheduler
from arbor.worker.sequence import GenerateRequest
from scripts.bench.drawn_models import DrawnModel, now, tokens_on
from tests import tiny

_GROUP, _SHARED, _OWN, _NEW, _PASS = 8, 200, 800, 48, 8192
# Enough for a hybrid to have a recurrent state for each sequence.
_CACHE_PER_SEQUENCE = 1024


def report(
    drawn: DrawnModel, device: torch.device, dtype: torch.dtype, sizes: tuple[int, ...]
) -> Iterator[str]:
    with drawn.on(device) as (folder, outline):
        model, size = LanguageModel(folder, dtype, device), outline.size
    bandwidth, shared, own = _bandwidth(device), tokens_on(device, _SHARED), tokens_on(device, _OWN)
    if device.type == "cuda":
        room = (torch.cuda.mem_get_info()[0] - 4 * GIB) / (size.keys_and_values * dtype.itemsize)
        sizes = tuple(each for each in sizes if each * _CACHE_PER_SEQUENCE <= room) or sizes[:1]
    scheduler = Scheduler(model, tiny.make_tokenizer(), max(sizes) * _CACHE_PER_SEQUENCE, _PASS)
    scheduler.adapters["adapter"] = _adapter(model)
    yield from scheduler.warnings

    # Untied embeddings are looked up, and not read whole.
    weights = size.parameters - size.outer + model.head.weight.numel()
    for sequences in sizes:
        tokens = sequences * own + sequences // _GROUP * shared
        read = (
            weights + tokens * size.keys_and_values
        ) * dtype.itemsize + 2 * 4 * sequences * size.recurrent_state
        _sample(scheduler, device, sequences, shared, own)  # This captures the graphs.
        prefill, step = _sample(scheduler, device, sequences, shared, own)
        floor = read / bandwidth
        yield (
            f"{sequences} sequences: {1000 * step:.1f} ms a step, or {step / floor:.1f} times the floor of "
            f"{1000 * floor:.1f}; prefill at {tokens / prefill:,.0f} tokens a second"
        )
    _, step = _sample(scheduler, device, sizes[0], shared, own, top_p=0.95)
    yield f"{sizes[0]} sequences with top_p: {1000 * step:.1f} ms a step"


def _sample(
    scheduler: Scheduler, device: torch.device, count: int, shared: int, own: int, **options: float
) -> tuple[float, float]:
    """The seconds until each sequence has a token, and those of a step from then on."""
    params, replies = {"max_new_tokens": _NEW, "ignore_eos": True} | options, []
    for _ in range(count // _GROUP):
        beginning = random.choices(range(3, 300), k=shared)
        for _ in range(_GROUP):
            prompt = beginning + random.choices(range(3, 300), k=own)
            request = GenerateRequest(input_ids=prompt, sampling_params=params, lora_path="adapter")
            replies.append(scheduler.generate(request))
    began = now(device)
    scheduler.iterate()
    while not all(sequence.logprobs for sequence in scheduler._sequences):
        scheduler.iterate()
    prefill, steps = now(device) - began, []
    while scheduler.running:
        began, is_whole = now(device), scheduler.running == count
        scheduler.iterate()
        steps += [now(device) - began] if is_whole else []
    assert all(len(reply.result()["output_ids"]) == _NEW for reply in replies)
    return prefill, median(steps)


def _adapter(model: LanguageModel) -> Adapter:
    layers = (layer for layer in model.linear_layers.values() if layer is not model.head)
    like = {"device": model.device, "dtype": model.dtype}
    return Adapter(
        {each: tuple(torch.randn(s, **like) / 100 for s in each.matrix_shapes(16)) for each in layers}
    )


def _bandwidth(device: torch.device) -> float:
    """In bytes a second, read and written by a large copy."""
    source, target = torch.ones(2, GIB // 4 if device.type == "cuda" else GIB // 64, device=device)
    began = now(device)
    for _ in range(20):
        target.copy_(source)
    return 20 * 2 * source.nbytes / (now(device) - began)
