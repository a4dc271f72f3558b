"""The built-in worker's time for a decoding step around a model that answers at once."""

import random
import time
from pathlib import Path
from statistics import median

import torch

from arbor.modeling.model import LanguageModel
from arbor.worker.scheduler import Scheduler
from arbor.worker.sequence import GenerateRequest
from tests import tiny

SEQUENCES, _GROUP, _STEPS = 256, 8, 40


def milliseconds_per_step(folder: Path, context: int) -> float:
    """Groups share a prompt of so many tokens. The step includes drawing from a tiny model's logits."""
    model, chance = LanguageModel(folder, torch.float32, torch.device("cpu")), random.Random(0)
    states, logits = torch.zeros(2**13, 1), torch.randn(SEQUENCES, tiny.VOCABULARY)
    model.tree_states = lambda tokens, _: states[: len(tokens)]
    model.logits = lambda rows: logits[: len(rows)].clone()
    # The first sequences decode for as long as the others' prompts are read.
    longest = SEQUENCES // _GROUP * context // 1000 + 2 * _STEPS
    scheduler = Scheduler(model, tiny.make_tokenizer(), SEQUENCES * (context // _GROUP + longest + 8))
    started = []
    for _ in range(SEQUENCES // _GROUP):
        prompt, params = (
            chance.choices(range(300), k=context),
            {"max_new_tokens": longest, "ignore_eos": True},
        )
        for _ in range(_GROUP):
            scheduler.generate(GenerateRequest(input_ids=prompt, sampling_params=params))
    while len(started) < SEQUENCES:
        scheduler.iterate()
        started = [sequence for sequence in scheduler._sequences if sequence.logprobs]
    times = []
    for _ in range(_STEPS):
        began = time.perf_counter()
        scheduler.iterate()
        times.append(time.perf_counter() - began)
    assert scheduler.running == SEQUENCES
    return 1000 * median(times)
